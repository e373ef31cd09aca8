//! Not written yet.
use {bytes::Bytes, std::path::{Path, PathBuf}};
pub(crate) enum Source { SavedModel(PathBuf), GraphDef(Bytes), TextGraphDef(Bytes), Onnx { bytes: Bytes, folder: PathBuf }, Tflite(Bytes) }
pub(crate) fn detect(_: &Path) -> crate::Result<Source> { Err(crate::error::error!(UnsupportedOps, "not written yet")) }
