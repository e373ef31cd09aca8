//! Why a Model isn't Ready, or a command is refused. The reason decides which condition shows it, and what happens next.

use std::{fmt::Display, iter};

use modelkiln_compiler as compiler;
use serde::{Deserialize, Serialize};

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

/// The conditions that lead to `Ready`, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Step {
    SourceReady,
    Compiled,
    WithinBudget,
    Published,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Reason {
    FetchFailed,
    DigestMismatch,
    SourceForbidden,
    SourceTooLarge,
    InvalidSpec,
    InvalidModel,
    UnsupportedOps,
    UnknownProfile,
    CheckFailed,
    OutOfMemory,
    TimedOut,
    /// The build's process or Job ended without a verdict.
    BuildFailed,
    OverBudget,
    PublishFailed,
    ArtifactLost,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub(crate) struct Failure {
    pub reason: Reason,
    pub message: String,
}

/// `failure!(FetchFailed, "…{x}")` makes a [`Failure`].
macro_rules! failure {
    ($reason:ident, $($message:tt)+) => {
        $crate::failure::Failure { reason: $crate::failure::Reason::$reason, message: format!($($message)+) }
    };
}
pub(crate) use failure;

impl Reason {
    pub fn step(self) -> Step {
        use Reason::*;
        match self {
            FetchFailed | DigestMismatch | SourceForbidden | SourceTooLarge => Step::SourceReady,
            InvalidSpec | InvalidModel | UnsupportedOps | UnknownProfile | CheckFailed => Step::Compiled,
            OutOfMemory | TimedOut | BuildFailed => Step::Compiled,
            OverBudget => Step::WithinBudget,
            PublishFailed | ArtifactLost => Step::Published,
        }
    }

    /// Whether a retry can help though nothing has changed. Otherwise the Model is `Stalled`.
    pub fn is_transient(self) -> bool {
        use Reason::*;
        matches!(self, FetchFailed | DigestMismatch | TimedOut | BuildFailed | PublishFailed | ArtifactLost)
    }
}

impl Failure {
    pub fn unwritable(place: impl Display, cause: impl Display) -> Self {
        failure!(PublishFailed, "can't write to {place}: {cause}")
    }

    pub fn unsaved_download(cause: std::io::Error) -> Self {
        failure!(FetchFailed, "can't write the download to disk: {cause}")
    }

    /// A failed exchange with `place`. A refusal by the address guard keeps its reason, however deep it lies.
    pub fn network(place: impl Display, error: &(dyn std::error::Error + 'static)) -> Self {
        let causes = || iter::successors(Some(error), |cause| cause.source());
        match causes().find_map(|cause| cause.downcast_ref::<Self>()) {
            Some(ours) => ours.clone(),
            None => failure!(FetchFailed, "{place}: {}", causes().last().unwrap_or(error)),
        }
    }

    /// Prefixes the place where it happened.
    pub fn within(self, place: impl Display) -> Self {
        Self { reason: self.reason, message: format!("{place}: {}", self.message) }
    }
}

impl From<compiler::Error> for Failure {
    fn from(refusal: compiler::Error) -> Self {
        let reason = match refusal.reason {
            compiler::Reason::InvalidSpec => Reason::InvalidSpec,
            compiler::Reason::UnsupportedOps => Reason::UnsupportedOps,
            compiler::Reason::CheckFailed => Reason::CheckFailed,
            compiler::Reason::OverBudget => Reason::OverBudget,
            compiler::Reason::PublishFailed => Reason::PublishFailed,
            _ => Reason::InvalidModel,
        };
        Self { reason, message: refusal.message }
    }
}
