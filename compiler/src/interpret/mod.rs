//! Not written yet.
use crate::{Result, ir::{Op, Tensor, Type}};
/// Runs one op that neither reads nor changes state. The types give quantization; results' shapes may not be fixed.
pub(crate) fn evaluate(_: &Op, _operands: &[&Tensor], _types: &[&Type], _results: &[&Type]) -> Result<Vec<Tensor>> { Err(crate::error::error!(UnsupportedOps, "not written yet")) }
