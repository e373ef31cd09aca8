//! Not written yet.
use {
    super::Options,
    crate::{Result, ir::Module},
    bytes::Bytes,
};
pub(crate) fn import(_: Bytes, _: &Options) -> Result<Module> {
    Err(crate::error::error!(UnsupportedOps, "not written yet"))
}
