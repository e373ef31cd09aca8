//! Not written yet.
use crate::{Device, Result, ir::Module};
pub(crate) fn expose_channels_last(module: Module, _: &[String]) -> Result<Module> { Ok(module) }
pub(crate) fn optimise(module: Module) -> Result<Module> { Ok(module) }
pub(crate) fn specialise(module: Module, _: &Device) -> Result<Module> { Ok(module) }
