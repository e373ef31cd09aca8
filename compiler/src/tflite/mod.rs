//! Not written yet.
use crate::{Device, Result, ir::{Graph, Module, Node}, report::Artifact};
/// `plan` is the arena offset of each value of the first signature's graph.
pub(crate) fn write(_: &Module, _: &Device, _plan: Option<&[Option<u32>]>, _: &std::path::Path) -> Result<Artifact> { Err(crate::error::error!(UnsupportedOps, "not written yet")) }
pub(crate) fn operator_name(_: &Graph, _: &Node) -> &'static str { "" }
