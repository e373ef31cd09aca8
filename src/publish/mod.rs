//! Pushes a build's files to a registry or a bucket, and gets them back.

mod bucket;
mod image;

use std::path::{Path, PathBuf};

use crate::{
    failure::{Failure, Reason, Result, failure},
    source::{Client, Remote, Scheme},
};

/// The artifact's name wherever it is published.
const MODEL: &str = "model.tflite";

/// One device's files.
pub(crate) struct Bundle {
    pub device: String,
    /// The artifact's.
    pub digest: String,
    pub model: PathBuf,
    /// The other files, by name.
    pub files: Vec<(String, PathBuf)>,
}

impl Bundle {
    /// Names this build for good, whereas the device's own name moves on to the next.
    fn version(&self) -> String {
        format!("{}-{:.12}", self.device, self.digest.trim_start_matches("sha256:"))
    }

    /// The model comes last, so that whoever sees it in a bucket finds the rest.
    fn members(&self) -> Vec<(String, PathBuf)> {
        self.files.iter().cloned().chain([(MODEL.into(), self.model.clone())]).collect()
    }
}

/// Pushes every bundle under its version, and only then moves the devices' names. Gives a lasting reference to each.
pub(crate) async fn push(
    client: &Client,
    output: &Remote,
    source_digest: &str,
    bundles: &[Bundle],
) -> Result<Vec<String>> {
    let pushed = match output.scheme()? {
        Scheme::Oci(_) => image::push(client, output, source_digest, bundles).await,
        Scheme::S3(_) => bucket::push(client, output, bundles).await,
        _ => Err(failure!(InvalidSpec, "an output's URL must start with oci:// or s3://")),
    };
    pushed.map_err(|failure| match failure.reason {
        Reason::InvalidSpec => failure,
        _ => failure!(PublishFailed, "can't push to {}: {failure}", output.url),
    })
}

/// Fetches what [`push`] gave `reference` for, and returns the folder that holds `model.tflite` and the other files.
pub(crate) async fn restore(client: &Client, output: &Remote, reference: &str, dir: &Path) -> Result<PathBuf> {
    // The largest artifact, and its C source at six characters a byte.
    const MAX_BYTES: u64 = 16 << 30;
    let url = match output.scheme()? {
        Scheme::Oci(_) => format!("oci://{reference}"),
        _ => reference.trim_end_matches(MODEL).to_owned(),
    };
    Ok(client.download(&Remote { url, ..output.clone() }, dir, MAX_BYTES).await?.path)
}

fn unreadable(cause: impl std::fmt::Display) -> Failure {
    failure!(PublishFailed, "can't read the build's files: {cause}")
}
