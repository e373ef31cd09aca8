//! Why a command ends with status 1.

use std::fmt::Display;

use crate::source;

pub(super) type Result<T> = std::result::Result<T, Refusal>;

/// The reason and message that a Model's condition would show.
#[derive(Debug)]
pub(super) struct Refusal {
    pub reason: String,
    pub message: String,
}

impl Refusal {
    pub fn new(reason: impl Display, message: impl Display) -> Self {
        Self { reason: reason.to_string(), message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new("InvalidSpec", message)
    }

    pub fn unwritable(place: impl Display, cause: impl Display) -> Self {
        Self::new("PublishFailed", format_args!("can't write to {place}: {cause}"))
    }

    /// Prefixes the place where it happened.
    pub fn within(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

impl From<modelkiln_compiler::Error> for Refusal {
    fn from(error: modelkiln_compiler::Error) -> Self {
        Self::new(format_args!("{:?}", error.reason), error.message)
    }
}

impl From<source::Error> for Refusal {
    fn from(error: source::Error) -> Self {
        Self::new(format_args!("{:?}", error.reason), error.message)
    }
}
