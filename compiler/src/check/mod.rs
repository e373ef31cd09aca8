//! Not written yet.
use crate::{Device, Progress, Request, Result, ir::Module, report::DeviceReport};
/// Sets the report's verification, note and output SNR. `imported` already has the channels-last interface.
pub(crate) fn verify(_imported: &Module, _artifact: &std::path::Path, _: &Device, _: &Request, _: &mut DeviceReport, _: &dyn Progress) -> Result<()> { Ok(()) }
