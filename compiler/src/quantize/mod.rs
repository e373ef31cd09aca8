//! Not written yet.
use crate::{Device, Progress, Request, Result, ir::Module, report::Accuracy};
pub(crate) fn quantize(_: Module, _: &Device, _: &Request, _: &dyn Progress) -> Result<(Module, Option<Accuracy>)> { Err(crate::error::error!(UnsupportedOps, "not written yet")) }
