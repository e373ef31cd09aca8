//! Not written yet.
use crate::{Device, Result, ir::Module};
pub(crate) fn legalize(module: Module, _: &Device) -> Result<Module> { Ok(module) }
