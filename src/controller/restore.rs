//! Brings the last good build back: the store from ConfigMaps or the output, then the ConfigMaps from the store.

use std::path::Path;

use tokio::time::timeout;

use super::{
    Context,
    attempt::{References, time_allowed},
    cache::Model,
    config_maps::{self, Versions},
    publish::store_failed,
};
use crate::{
    api::DeviceStatus,
    failure::{Reason, Result, failure},
    publish,
    store::Digest,
};

pub(super) async fn run(context: &Context, model: &Model) -> Result<Versions> {
    let (mut versions, mut first_failure) = (Versions::new(), None);
    for device in &model.status.devices {
        let refilled = refill(context, model, device).await;
        // A ConfigMap that couldn't be read may have the last copy of a file.
        let is_safe = refilled.as_ref().err().is_none_or(|failure| failure.reason == Reason::ArtifactLost);
        if is_safe && context.store.contains(&device.artifact.digest) {
            versions.append(&mut config_maps::write(context, model, std::slice::from_ref(device)).await?);
        }
        first_failure = first_failure.or(refilled.err());
    }
    first_failure.map_or(Ok(versions), Err)
}

async fn refill(context: &Context, model: &Model, device: &DeviceStatus) -> Result<()> {
    let is_whole = || device.digests().all(|digest| context.store.contains(digest));
    if is_whole() {
        return Ok(());
    }
    let workspace = context.store.workspace().map_err(store_failed)?;
    config_maps::read(context, model, device, workspace.path()).await?;
    take_from(context, device, workspace.path()).await?;

    let lost = |cause: &dyn std::fmt::Display| {
        failure!(ArtifactLost, "the store has lost files of the device {:?}, and {cause}", device.name)
    };
    if !is_whole()
        && let (Ok(spec), Some(reference)) = (&model.spec, &device.artifact.reference)
        && let Some(output) = &spec.output
    {
        let pull = async {
            let remote = References { context, namespace: model.home() }.output(output).await?;
            let dir = workspace.path().join("output");
            let pulled =
                timeout(time_allowed(context, spec)?, publish::restore(&context.web, &remote, reference, &dir));
            pulled.await.map_err(|_| failure!(FetchFailed, "it timed out"))?
        };
        let dir = pull.await.map_err(|cause| lost(&format_args!("pulling {reference} failed: {cause}")))?;
        take_from(context, device, &dir).await?;
    }
    if is_whole() { Ok(()) } else { Err(lost(&"no copy of them is left")) }
}

/// Stores the files in `dir` that are missing, and have the digests that the status says.
async fn take_from(context: &Context, device: &DeviceStatus, dir: &Path) -> Result<()> {
    let names = ["model.tflite"].into_iter().chain(device.files.iter().map(|file| file.name.as_str()));
    for (name, digest) in names.zip(device.digests()).filter(|(_, digest)| !context.store.contains(digest)) {
        let Some(path) = Path::new(name).file_name().map(|name| dir.join(name)) else { continue };
        if Digest::of_file(&path).await.is_ok_and(|found| Some(found) == Digest::parse(digest)) {
            context.store.put(&path).await.map_err(store_failed)?;
        }
    }
    Ok(())
}
