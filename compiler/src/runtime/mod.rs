//! Times models in a real LiteRT library. The library is loaded into this process, so a server must not call these.

use std::path::Path;

use crate::{
    Result,
    device::{Profile, profile::Measurement},
    error::refuse,
};

/// Times generated probes, and fits a profile to them. `progress` gets the steps done and their total.
pub fn calibrate(library: &Path, _threads: usize, _progress: &dyn Fn(u64, u64)) -> Result<Profile> {
    refuse!(InvalidSpec, "can't load {}", library.display())
}

/// Times a `.tflite` file, records the times in `profile`, and returns them.
pub fn measure(library: &Path, _threads: usize, _model: &Path, _profile: &mut Profile) -> Result<Measurement> {
    refuse!(InvalidSpec, "can't load {}", library.display())
}
