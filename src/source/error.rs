//! Failures to fetch or push, each with the reason that a Model's condition shows.

use std::{fmt::Display, iter};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    FetchFailed,
    DigestMismatch,
    SourceForbidden,
    SourceTooLarge,
    /// A URL, path or Secret that can't work as it is written.
    InvalidSpec,
    /// A damaged archive.
    InvalidModel,
    PublishFailed,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Error {
    pub reason: Reason,
    pub message: String,
}

/// `error!(FetchFailed, "…{x}")` makes an [`Error`].
macro_rules! error {
    ($reason:ident, $($message:tt)+) => {
        $crate::source::Error { reason: $crate::source::Reason::$reason, message: format!($($message)+) }
    };
}
pub(crate) use error;

impl Error {
    pub(super) fn disk(cause: std::io::Error) -> Self {
        error!(FetchFailed, "can't write the download to disk: {cause}")
    }

    /// A failed exchange with `place`. A refusal by the address guard keeps its reason, however deep it lies.
    pub(crate) fn network(place: impl Display, failure: &(dyn std::error::Error + 'static)) -> Self {
        let causes = || iter::successors(Some(failure), |cause| cause.source());
        match causes().find_map(|cause| cause.downcast_ref::<Self>()) {
            Some(ours) => ours.clone(),
            None => error!(FetchFailed, "{place}: {}", causes().last().unwrap_or(failure)),
        }
    }
}
