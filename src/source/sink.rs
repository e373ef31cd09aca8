//! Writes a download's files to disk, hashing them on the way and holding them to one limit.

use std::{
    path::{Component, Path, PathBuf},
    pin::pin,
};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use indicatif::HumanBytes;
use reqwest::Response;
use sha2::{Digest, Sha256};
use tokio::{fs, io::AsyncWriteExt};

use super::{Download, client, digest};
use crate::failure::{Failure, Result, failure};

/// The most files in one prefix, repository or archive.
pub(super) const MAX_FILES: usize = 10_000;

pub(super) struct Sink {
    pub root: PathBuf,
    pub max_bytes: u64,
    written: u64,
    /// Paths below `root`, and their digests.
    files: Vec<(String, String)>,
}

impl Sink {
    pub(super) fn new(root: PathBuf, max_bytes: u64) -> Self {
        Self { root, max_bytes, written: 0, files: Vec::new() }
    }

    /// Refuses at once what is announced to be too large.
    pub(super) fn expect(&self, bytes: u64) -> Result<()> {
        if self.written.saturating_add(bytes) > self.max_bytes {
            return Err(failure!(SourceTooLarge, "the source is over the limit of {}", HumanBytes(self.max_bytes)));
        }
        Ok(())
    }

    /// Saves one file, and gives its digest.
    pub(super) async fn save(&mut self, name: &str, body: impl Stream<Item = Result<Bytes>>) -> Result<String> {
        let path = below(&self.root, Path::new(name))
            .ok_or_else(|| failure!(InvalidModel, "the source has a file named {name:?}, which leads out of it"))?;
        fs::create_dir_all(path.parent().unwrap_or(&self.root)).await.map_err(Failure::unsaved_download)?;
        let mut file = fs::File::create(&path).await.map_err(Failure::unsaved_download)?;
        let (mut body, mut hasher) = (pin!(body), Sha256::new());
        while let Some(chunk) = body.try_next().await? {
            self.expect(chunk.len() as u64)?;
            self.written += chunk.len() as u64;
            hasher.update(&chunk);
            file.write_all(&chunk).await.map_err(Failure::unsaved_download)?;
        }
        file.flush().await.map_err(Failure::unsaved_download)?;
        let digest = digest::finish(hasher);
        self.files.push((name.to_owned(), digest.clone()));
        Ok(digest)
    }

    pub(super) async fn save_response(&mut self, name: &str, response: Response) -> Result<String> {
        let response = client::successful(response)?;
        self.expect(response.content_length().unwrap_or(0))?;
        let url = response.url().clone();
        self.save(name, response.bytes_stream().map_err(|cause| client::failed(&url, cause))).await
    }

    /// All that was saved, as one folder.
    pub(super) fn into_folder(self, revision: Option<String>) -> Download {
        Download { digest: digest::of_listing(self.files), path: self.root, revision }
    }
}

/// `root/relative`, unless `relative` could lead out of `root`. A leading slash is ignored, as `tar` does.
pub(super) fn below(root: &Path, relative: &Path) -> Option<PathBuf> {
    relative.components().try_fold(root.to_owned(), |path, component| match component {
        Component::Normal(name) => Some(path.join(name)),
        Component::CurDir | Component::RootDir => Some(path),
        Component::ParentDir | Component::Prefix(_) => None,
    })
}

/// A name for the file at the end of a URL's path. It only serves messages, since formats are told by content.
pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().filter(|name| (1..200).contains(&name.len()) && !name.starts_with('.')).unwrap_or("model")
}
