//! `oci://registry/repository[:tag|@digest]`: an image's layers, or the files of an artifact as ORAS pushes them.

use std::fs;

use oci_spec::image::{ANNOTATION_TITLE, Descriptor};
use serde::Deserialize;

use super::{
    Client, Download, Remote,
    archive::Unpacker,
    digest,
    registry::Registry,
    sink::{MAX_FILES, Sink},
};
use crate::failure::{Failure, Result, failure};

/// What matters of an image's manifest, or of an index.
#[derive(Deserialize)]
struct Manifest {
    #[serde(default)]
    manifests: Vec<Descriptor>,
    #[serde(default)]
    layers: Vec<Descriptor>,
}

pub(super) async fn download(client: &Client, remote: &Remote, mut sink: Sink) -> Result<Download> {
    let mut registry = Registry::open(client, remote)?;
    let (mut manifest, digest) = read_manifest(&mut registry, None).await?;
    // A model is the same on every platform, and attestations come after the images.
    if let Some(first) = manifest.manifests.first() {
        manifest = read_manifest(&mut registry, Some(first.digest().as_ref())).await?.0;
    }
    if !(1..=MAX_FILES).contains(&manifest.layers.len()) {
        return Err(failure!(InvalidModel, "{} has {} layers", remote.url, manifest.layers.len()));
    }
    sink.expect(manifest.layers.iter().fold(0, |total, layer| layer.size().saturating_add(total)))?;

    let (root, mut archives) = (sink.root.join("files"), Vec::new());
    for (index, layer) in manifest.layers.iter().enumerate() {
        let name = match file_name(layer) {
            Some(name) => format!("files/{name}"),
            None if layer.media_type().as_ref().contains("tar") => format!("layer-{index}"),
            None => format!("files/layer-{index}"),
        };
        // A layer's `urls` are ignored: they could lead anywhere.
        let saved = sink.save_response(&name, registry.blob(layer.digest().as_ref()).await?).await?;
        digest::verify(&saved, Some(layer.digest().as_ref()))
            .map_err(|_| failure!(FetchFailed, "layer {} of {} arrived damaged", layer.digest(), remote.url))?;
        archives.extend((!name.starts_with("files/")).then(|| sink.root.join(name)));
    }

    let (into, max_bytes) = (root.clone(), sink.max_bytes);
    let unpack = move || {
        let mut unpacker = Unpacker::new(max_bytes);
        archives.iter().try_for_each(|layer| {
            unpacker.apply_layer(layer, &into)?;
            fs::remove_file(layer).map_err(Failure::unsaved_download)
        })
    };
    tokio::task::spawn_blocking(unpack).await.map_err(|cause| failure!(FetchFailed, "can't unpack: {cause}"))??;
    Ok(Download { path: root, revision: Some(digest.clone()), digest })
}

pub(super) async fn revision(client: &Client, remote: &Remote) -> Result<String> {
    let mut registry = Registry::open(client, remote)?;
    registry.manifest_digest(&version(&registry)).await
}

fn version(registry: &Registry) -> String {
    registry.reference.digest().or(registry.reference.tag()).unwrap_or("latest").into()
}

async fn read_manifest(registry: &mut Registry, digest: Option<&str>) -> Result<(Manifest, String)> {
    let (bytes, digest) = registry.manifest(&digest.map_or_else(|| version(registry), String::from)).await?;
    let manifest = serde_json::from_slice(&bytes)
        .map_err(|cause| failure!(FetchFailed, "the manifest of {} is malformed: {cause}", registry.reference))?;
    Ok((manifest, digest))
}

/// The name of a layer that is one file. ORAS marks a folder that it has packed.
fn file_name(layer: &Descriptor) -> Option<&String> {
    let annotations = layer.annotations().as_ref()?;
    annotations.get(ANNOTATION_TITLE).filter(|_| !annotations.contains_key("io.deis.oras.content.unpack"))
}
