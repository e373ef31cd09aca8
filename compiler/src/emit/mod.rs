//! Not written yet.
use crate::{Device, Result, ir::Module, report::{DeviceReport, File}};
pub(crate) fn files(_: &Module, _: &Device, _: &DeviceReport, _artifact: &std::path::Path) -> Result<Vec<File>> { Ok(Vec::new()) }
