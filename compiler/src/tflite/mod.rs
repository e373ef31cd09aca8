//! The TFLite format: its operators and their versions, and a deterministic writer.

mod artifact;
mod buffers;
mod builtin;
mod model;
mod operator;
mod options;
pub(crate) mod schema;
mod select;
mod sparse;
mod subgraph;
mod tables;
mod version;

pub(crate) use self::{
    artifact::Artifact,
    builtin::Builtin,
    model::serialize,
    options::{Field, Options, Passthrough, PrivateTensor},
    select::{builtin_of, padding_of},
    version::{oldest_runtime, version_of},
};
