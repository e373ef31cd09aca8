//! One attempt at a Model: resolve → fetch → build → publish.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::Api;
use modelkiln_compiler::{Profile, report};
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Context,
    cache::Model,
    conditions::{Goal, StatusExt},
    decide::Damage,
    publish::{self, Published},
};
use crate::{
    api::{Device, KeyRef, ModelSpec, ModelStatus, Output, SecretRef, Source, Span},
    build::{InputFile, Task},
    failure::{Result, failure},
    source::{Credentials, Download, Remote},
    store::{Digest, Hold},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(super) async fn run(context: &Context, model: &Model, goal: &Goal, damage: Damage) -> Result<Published> {
    let spec = model.spec.as_ref().map_err(|cause| failure!(InvalidSpec, "the spec can't be read: {cause}"))?;
    span("interval", &spec.interval)?;
    let allowed = time_allowed(context, spec)?;
    let references = References { context, namespace: model.home() };
    // Only a Model that is looked at on its interval keeps the work of another compiler, and isn't pushed again.
    let is_routine = model.status.is_ready() && model.status.answers(goal) && damage == Damage::None;
    let may_keep = is_routine || model.status.compiler_version.as_deref() == Some(VERSION);
    let last_good = hold_all(context, &model.status).filter(|_| may_keep);

    let attempt = Attempt { context, model, spec, goal, references, allowed };
    let (status, holds) = attempt.build(last_good).await?;
    if is_routine && status.build_key == model.status.build_key {
        return Ok(Published { status, holds, config_maps: Default::default() });
    }
    let publishing = timeout(allowed, publish::run(context, model, spec, status, holds));
    publishing.await.map_err(|_| failure!(PublishFailed, "publishing took over {}", pretty(allowed)))?
}

pub(super) fn time_allowed(context: &Context, spec: &ModelSpec) -> Result<Duration> {
    Ok(span("timeout", &spec.timeout)?.unwrap_or(DEFAULT_TIMEOUT).min(context.options.max_timeout))
}

fn span(field: &str, span: &Option<Span>) -> Result<Option<Duration>> {
    span.as_ref().map(Span::duration).transpose().map_err(|cause| failure!(InvalidSpec, "{field}: {cause}"))
}

fn pretty(duration: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(duration)
}

fn hold_all(context: &Context, status: &ModelStatus) -> Option<Vec<Hold>> {
    status.devices.iter().flat_map(|device| device.digests()).map(|digest| context.store.hold(digest)).collect()
}

struct Attempt<'a> {
    context: &'a Context,
    model: &'a Model,
    spec: &'a ModelSpec,
    goal: &'a Goal,
    references: References<'a>,
    allowed: Duration,
}

impl Attempt<'_> {
    /// Gives the status that describes the build. `last_good` is there if that build may stand for unchanged files.
    async fn build(&self, last_good: Option<Vec<Hold>>) -> Result<(ModelStatus, Vec<Hold>)> {
        let Self { context, model, spec, .. } = *self;
        let (deadline, old, files) = (Instant::now() + self.allowed, &model.status, spec.files());
        let late = |_| failure!(FetchFailed, "fetching took over {}: see spec.timeout", pretty(self.allowed));

        let mut profiles = Vec::new();
        for device in spec.targets().iter() {
            let profile = self.references.profile(device).await;
            profiles.push(profile.map_err(|failure| failure.within(format_args!("device {:?}", device.name)))?);
        }
        let fields: Vec<PathBuf> = files.iter().map(|(field, _)| field.into()).collect();
        let request = spec.request(&fields, profiles)?;

        if let Some(holds) = &last_good
            && old.observed_revisions.is_some()
            && old.observed_generation == Some(self.goal.generation)
            && timeout_at(deadline, self.current_revisions()).await.map_err(late)? == old.observed_revisions
        {
            return Ok((old.clone(), holds.clone()));
        }

        let workspace = context.store.workspace().map_err(publish::store_failed)?;
        let (mut inputs, mut revisions) = (Vec::new(), Vec::new());
        for (index, (field, source)) in files.into_iter().enumerate() {
            let dir = workspace.path().join(index.to_string());
            let fetched = timeout_at(deadline, self.fetch(source, &dir)).await.map_err(late)?;
            let Download { path, digest, revision } = fetched.map_err(|failure| failure.within(&field))?;
            let download = path.strip_prefix(workspace.path()).unwrap_or(&path).to_owned();
            inputs.push(InputFile { field, download, digest, path: source.path.clone() });
            revisions.extend(source.url.is_some().then_some(revision));
        }
        let digests = inputs.iter().map(|input| Some(input.digest.clone())).collect();
        let mut status = ModelStatus {
            observed_revisions: self.fingerprint(revisions),
            observed_content: self.fingerprint(digests),
            ..old.clone()
        };
        let task = Task { files: inputs, request, max_bytes: context.options.max_source_size };
        let key = context.builder.key(model, &task);
        if let Some(holds) = last_good
            && (status.observed_content == old.observed_content || old.build_key == Some(key.to_string()))
        {
            return Ok((status, holds));
        }

        let time_left = deadline.saturating_duration_since(Instant::now());
        let (built, holds) = context.builder.build(model, &task, workspace.path(), time_left).await?;
        status.build_key = Some(key.to_string());
        status.compiler_version = Some(VERSION.into());
        status.source = Some(report::Source { digest: task.files[0].digest.clone(), format: built.format });
        status.devices = built.devices;
        Ok((status, holds))
    }

    /// Stands for this spec with these versions of its files, if all have one.
    fn fingerprint(&self, versions: Vec<Option<String>>) -> Option<String> {
        let versions: Vec<_> = versions.into_iter().collect::<Option<_>>()?;
        Some(Digest::of(&(self.goal.generation, &self.goal.references, versions)).to_string())
    }

    /// A server that won't say is left to the download, which then reports any fault.
    async fn current_revisions(&self) -> Option<String> {
        let mut revisions = Vec::new();
        for (_, source) in self.spec.files() {
            if let Some(url) = &source.url {
                let remote = self.references.source(url, source).await.ok()?;
                revisions.push(self.context.web.revision(&remote).await.ok()?);
            }
        }
        self.fingerprint(revisions)
    }

    async fn fetch(&self, source: &Source, dir: &Path) -> Result<Download> {
        let download = match (&source.url, &source.config_map_ref) {
            (Some(url), None) => {
                let remote = self.references.source(url, source).await?;
                self.context.web.download(&remote, dir, self.context.options.max_source_size).await?
            }
            (None, Some(key)) => Download::from_bytes(&self.references.config_map(key).await?, dir)?,
            _ => return Err(failure!(InvalidSpec, "set one of url and configMapRef")),
        };
        download.verify(source.digest.as_deref())?;
        Ok(download)
    }
}

/// Reads the objects that a spec names. Secrets and the content of ConfigMaps are read when needed, and not kept.
pub(super) struct References<'a> {
    pub context: &'a Context,
    pub namespace: &'a str,
}

impl References<'_> {
    pub async fn output(&self, output: &Output) -> Result<Remote> {
        let Output { url, secret_ref, endpoint, region, insecure } = output.clone();
        let credentials = self.credentials(&secret_ref).await;
        let credentials = credentials.map_err(|cause| failure!(PublishFailed, "output: {cause}"))?;
        Ok(Remote { url, path: None, endpoint, region, insecure, credentials })
    }

    async fn source(&self, url: &str, source: &Source) -> Result<Remote> {
        let Source { path, secret_ref, endpoint, region, insecure, .. } = source.clone();
        Ok(Remote {
            url: url.into(),
            path,
            endpoint,
            region,
            insecure,
            credentials: self.credentials(&secret_ref).await?,
        })
    }

    /// Secrets aren't watched, so whatever is wrong with one is retried.
    async fn credentials(&self, secret: &Option<SecretRef>) -> Result<Credentials> {
        let Some(SecretRef { name }) = secret else { return Ok(Credentials::default()) };
        let secret = Api::<Secret>::namespaced(self.context.client.clone(), self.namespace).get_opt(name).await;
        let secret = secret.map_err(|cause| failure!(FetchFailed, "can't read the Secret {name}: {cause}"))?;
        let secret = secret.ok_or_else(|| failure!(FetchFailed, "the Secret {name} doesn't exist"))?;
        let data: BTreeMap<_, _> = secret.data.into_iter().flatten().map(|(key, value)| (key, value.0)).collect();
        Credentials::from_secret(&data).map_err(|cause| failure!(FetchFailed, "Secret {name}: {cause}"))
    }

    async fn config_map(&self, KeyRef { name, key }: &KeyRef) -> Result<Vec<u8>> {
        let map = Api::<ConfigMap>::namespaced(self.context.client.clone(), self.namespace).get_opt(name).await;
        let map = map.map_err(|cause| failure!(FetchFailed, "can't read the ConfigMap {name}: {cause}"))?;
        let map = map.ok_or_else(|| failure!(FetchFailed, "the ConfigMap {name} doesn't exist"))?;
        let binary = map.binary_data.and_then(|mut data| data.remove(key)).map(|bytes| bytes.0);
        let content = binary.or_else(|| map.data?.remove(key).map(String::into_bytes));
        content.ok_or_else(|| failure!(FetchFailed, "the ConfigMap {name} has no key {key:?}"))
    }

    async fn profile(&self, device: &Device) -> Result<Profile> {
        if let Some(key) = &device.profile_ref {
            return Ok(Profile::from_yaml(&String::from_utf8_lossy(&self.config_map(key).await?))?.1);
        }
        let name = device.profile_name();
        let Some(stored) = self.context.cache.profile(name) else {
            return Profile::builtin(name).ok_or_else(|| {
                let known = Profile::builtin_names().collect::<Vec<_>>().join(", ");
                failure!(
                    UnknownProfile,
                    "there is no profile {name:?}: create that DeviceProfile, or use one of {known}"
                )
            });
        };
        let invalid = |cause: &dyn std::fmt::Display| failure!(InvalidSpec, "DeviceProfile {name}: {cause}");
        let profile = &stored.0.as_ref().map_err(|cause| invalid(cause))?.spec.0;
        profile.validate().map_err(|cause| invalid(&cause))?;
        Ok(profile.clone())
    }
}
