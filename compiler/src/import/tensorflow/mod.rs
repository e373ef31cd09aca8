//! Not written yet.
use {super::Options, crate::{Result, ir::Module}, bytes::Bytes};
pub(crate) fn saved_model(_folder: &std::path::Path, _: &Options) -> Result<Module> { Err(crate::error::error!(UnsupportedOps, "not written yet")) }
pub(crate) fn graph_def(_: Bytes, _: &Options) -> Result<Module> { Err(crate::error::error!(UnsupportedOps, "not written yet")) }
pub(crate) fn text_graph_def(_: Bytes, _: &Options) -> Result<Module> { Err(crate::error::error!(UnsupportedOps, "not written yet")) }
