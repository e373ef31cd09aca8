//! What a device can run, and at what cost.

pub mod profile;

pub use profile::{Basis, Profile};

use crate::{Device, Result, ir::Module};
pub(crate) fn place(module: Module, _: &Device) -> Result<Module> { Ok(module) }
pub(crate) fn schedule(module: Module, _: &Profile) -> Module { module }
pub(crate) fn offline_plan(_: &Module, _: &Profile) -> Option<Vec<Option<u32>>> { None }
