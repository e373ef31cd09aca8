//! The compiler core of modelkiln.

pub mod device;
mod error;
pub mod report;
pub mod request;
pub mod runtime;
pub mod yaml;

pub use error::{Error, Reason, Result};
