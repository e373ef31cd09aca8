//! Makes a stored build available: in the output, in ConfigMaps, and under its URLs.

use std::io;

use super::{
    Context,
    attempt::References,
    cache::Model,
    config_maps::{self, Versions},
};
use crate::{
    api::{DeviceStatus, ModelSpec, ModelStatus},
    failure::{Failure, Result, failure},
    publish::{Bundle, push},
    store::{Digest, Hold, LocalCopy},
};

/// A build that only awaits its status.
pub(super) struct Published {
    /// Its conditions are still the old ones.
    pub status: ModelStatus,
    pub holds: Vec<Hold>,
    pub config_maps: Versions,
}

/// Whatever can be seen to fail is tried before anything changes, so that all devices are published or none.
pub(super) async fn run(
    context: &Context,
    model: &Model,
    spec: &ModelSpec,
    mut status: ModelStatus,
    holds: Vec<Hold>,
) -> Result<Published> {
    for device in &mut status.devices {
        device.artifact.config_map = config_maps::name(context, model, device);
        device.artifact.reference = None;
    }
    let changes =
        status.devices.iter().flat_map(|device| &device.artifact.config_map).count() + spec.output.iter().len();
    if changes > 1 {
        config_maps::rehearse(context, model, &status.devices).await?;
    }
    if let Some(output) = &spec.output {
        let remote = References { context, namespace: model.home() }.output(output).await?;
        let (mut bundles, mut copies) = (Vec::new(), Vec::new());
        for device in &status.devices {
            bundles.push(bundle(context, device, &mut copies).await?);
        }
        let source = status.source.as_ref().map_or("", |source| &source.digest);
        let references = push(&context.web, &remote, source, &bundles).await?;
        status.devices.iter_mut().zip(references).for_each(|(device, pushed)| device.artifact.reference = Some(pushed));
    }
    let config_maps = config_maps::write(context, model, &status.devices).await?;
    config_maps::prune(context, model, &status.devices).await?;
    Ok(Published { status: linked(context, status), holds, config_maps })
}

pub(super) fn linked(context: &Context, mut status: ModelStatus) -> ModelStatus {
    for device in &mut status.devices {
        device.artifact.url = context.url_of(&device.artifact.digest);
        device.files.iter_mut().for_each(|file| file.url = format!("{}/{}", context.url_of(&file.digest), file.name));
    }
    status
}

pub(super) async fn checked_out(context: &Context, digest: &str) -> Result<LocalCopy> {
    let missing = || failure!(PublishFailed, "the store no longer has {digest}");
    context.store.get(Digest::parse(digest).ok_or_else(missing)?).await.map_err(store_failed)?.ok_or_else(missing)
}

pub(super) fn store_failed(cause: io::Error) -> Failure {
    failure!(PublishFailed, "the store failed: {cause}")
}

/// `copies` keeps the bundle's paths valid.
async fn bundle(context: &Context, device: &DeviceStatus, copies: &mut Vec<LocalCopy>) -> Result<Bundle> {
    let mut paths = Vec::new();
    for digest in device.digests() {
        let copy = checked_out(context, digest).await?;
        paths.push(copy.path.clone());
        copies.push(copy);
    }
    let model = paths.remove(0);
    let files = device.files.iter().map(|file| file.name.clone()).zip(paths).collect();
    Ok(Bundle { device: device.name.clone(), digest: device.artifact.digest.clone(), model, files })
}
