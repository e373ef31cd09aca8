//! Times models in a real LiteRT library. The library is loaded into this process, so a server must not call these.

mod calibrate;
mod fit;
mod litert;
mod measure;
mod probes;
mod timing;

pub use self::{calibrate::calibrate, measure::measure};
