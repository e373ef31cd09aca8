//! What a device can run, and at what cost.

pub mod profile;

pub use profile::{Basis, Profile};
