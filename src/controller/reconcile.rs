//! Observe, decide, act. Long work runs in tasks of its own, which wake the Model when they end.
//! This is the only place that writes a status.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, future::ready, stream};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Resource, ResourceExt,
    runtime::{
        controller::{self, Controller},
        events::{Event, EventType, Recorder},
    },
};
use serde_json::json;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, info, info_span, warn};

use super::{
    Context, attempt,
    cache::{Model, ModelRef, Notice},
    conditions::{self, Goal, StatusExt},
    config_maps::{self, Versions},
    decide::{Action, Damage, History, Observed, Work, back_off, decide},
    lock,
    publish::{self, Published},
    restore,
};
use crate::{
    api::{ModelStatus, REQUESTED_AT},
    failure::{Reason, Result, failure},
    store::Hold,
};

/// One term as the leader. Dropping it cancels all work.
struct Reconciler {
    context: Arc<Context>,
    tracks: Mutex<HashMap<ModelRef, Track>>,
}

/// What is remembered of one Model.
struct Track {
    uid: Option<String>,
    goal: Goal,
    history: History,
    task: Option<(AbortOnDropHandle<()>, oneshot::Receiver<Outcome>)>,
    /// A finished build that the status doesn't show yet.
    unrecorded: Option<Box<Result<Published>>>,
    /// The resource version that the last write replaced, and the blobs that only the new status refers to.
    superseded: Option<(Option<String>, Vec<Hold>)>,
    config_maps: Versions,
}

enum Outcome {
    Built(Box<Result<Published>>),
    Restored(Result<Versions>),
}

/// What a look at a Model comes to.
enum Next {
    Write(Box<ModelStatus>),
    Wait(Option<Instant>),
}

/// Reconciles until the future is dropped.
pub(super) async fn run(context: Arc<Context>) {
    let reconciler = Arc::new(Reconciler { context: context.clone(), tracks: Mutex::default() });
    let _cancel_all = Cancel(reconciler.clone());
    let listener = reconciler.clone();
    let triggers = context.cache.listen().filter_map(move |notice| ready(listener.hear(notice)));
    Controller::for_stream(stream::pending(), context.cache.models.clone())
        .reconcile_on(triggers)
        .with_config(controller::Config::default().concurrency(16))
        .run(reconcile, write_failed, reconciler)
        .for_each(|_| ready(()))
        .await;
}

struct Cancel(Arc<Reconciler>);

impl Drop for Cancel {
    fn drop(&mut self) {
        self.0.context.builder.hand_over(true);
        lock(&self.0.tracks).clear();
    }
}

async fn reconcile(model: Arc<Model>, reconciler: Arc<Reconciler>) -> kube::Result<controller::Action> {
    let until = match reconciler.look(&model, Instant::now()) {
        Next::Write(status) => reconciler.write(&model, *status).await.map(|()| None)?,
        Next::Wait(until) => until,
    };
    let requeue = |until: Instant| controller::Action::requeue(until.saturating_duration_since(Instant::now()));
    Ok(until.map_or_else(controller::Action::await_change, requeue))
}

fn write_failed(_: Arc<Model>, error: &kube::Error, _: Arc<Reconciler>) -> controller::Action {
    warn!(%error, "can't write the status");
    controller::Action::requeue(back_off(3, fastrand::f64()))
}

impl Reconciler {
    fn hear(&self, notice: Notice) -> Option<ModelRef> {
        match notice {
            Notice::Changed(model) => return Some(model),
            Notice::Deleted(Some(model)) => drop(lock(&self.tracks).remove(&model)),
            Notice::Deleted(None) => {
                lock(&self.tracks).retain(|model, _| self.context.cache.models.get(model).is_some())
            }
        }
        None
    }

    fn look(&self, model: &Arc<Model>, now: Instant) -> Next {
        let (context, mut tracks) = (&self.context, lock(&self.tracks));
        if !context.cache.in_scope(model) || model.metadata.deletion_timestamp.is_some() {
            tracks.remove(&model.key());
            return Next::Wait(None);
        }
        let goal = Goal {
            generation: model.metadata.generation.unwrap_or_default(),
            requested_at: model.annotations().get(REQUESTED_AT).cloned(),
            references: context.cache.references(model),
        };
        let interval = interval(context, model);
        let track = tracks.entry(model.key()).or_insert_with(|| Track::new(model, goal.clone(), interval, now));
        // The cache doesn't have our last write yet. It will wake the Model when it does.
        if track.superseded.as_ref().is_some_and(|(version, _)| *version == model.metadata.resource_version) {
            return Next::Wait(None);
        }
        track.superseded = None;
        if track.goal != goal || track.uid != model.metadata.uid {
            *track = Track::new(model, goal, interval, now);
        }
        track.collect_outcome(context, model, now);

        let damage = damage(context, model, &mut track.config_maps);
        if damage == Damage::None {
            (track.history.restorations, track.history.restore_at, track.history.beyond_repair) = (0, None, false);
        }
        if let Some(result) = &track.unrecorded {
            let status = conclude(&model.status, &track.goal, result, damage);
            let retries = result.is_err() && !status.is_stalled();
            track.history.retry_at = retries.then(|| now + back_off(track.history.failures, fastrand::f64()));
            match changed(model, status) {
                Some(status) => return Next::Write(status),
                None => track.unrecorded = None,
            }
        }

        let status = &model.status;
        let moved = status.devices.iter().any(|device| device.artifact.url != context.url_of(&device.artifact.digest));
        let (goal, suspended) = (track.goal.clone(), model.spec.as_ref().is_ok_and(|spec| spec.suspend));
        let seen = Observed { goal: &goal, status, suspended, interval, damage, moved };
        let status = loop {
            match decide(&seen, &track.history, now) {
                Action::Start(work) => track.start(work, context, model, damage, now),
                Action::Wait(until) => return Next::Wait(until),
                Action::Announce => break conditions::progressing(status.clone(), &goal),
                Action::Settle => break conditions::settled(status.clone()),
                Action::Relink => break publish::linked(context, status.clone()),
            }
        };
        changed(model, status).map_or(Next::Wait(None), Next::Write)
    }

    async fn write(&self, model: &Model, status: ModelStatus) -> kube::Result<()> {
        let (name, version) = (model.name_any(), &model.metadata.resource_version);
        let body = json!({
            "apiVersion": Model::api_version(&()),
            "kind": Model::kind(&()),
            "metadata": {"name": name, "resourceVersion": version},
            "status": status,
        });
        let api = Api::<Model>::namespaced(self.context.client.clone(), model.home());
        let written = match api.replace_subresource("status", &name, &Default::default(), &body).await {
            // The change that we haven't seen yet will wake the Model.
            Err(kube::Error::Api(refusal)) if refusal.is_conflict() || refusal.is_not_found() => return Ok(()),
            written => written?,
        };
        if let Some(track) = lock(&self.tracks).get_mut(&model.key()) {
            let holds = track.unrecorded.take().and_then(|result| result.ok()).map(|published| published.holds);
            if written.metadata.resource_version != *version {
                track.superseded = Some((version.clone(), holds.unwrap_or_default()));
            }
        }
        if let Some(ready) = status.ready().filter(|ready| ready.status != "Unknown") {
            let said_before = model.status.ready().is_some_and(|old| old.message == ready.message);
            if !said_before || status.build_key != model.status.build_key {
                let kind = if status.is_ready() { EventType::Normal } else { EventType::Warning };
                tell(&self.context, model, kind, &ready.reason, &ready.message).await;
            }
        }
        Ok(())
    }
}

impl Track {
    fn new(model: &Model, goal: Goal, interval: Option<Duration>, now: Instant) -> Self {
        // Nobody knows when the source was last looked at. A random guess spreads the looks after a restart.
        let checked_at = now.checked_sub(interval.unwrap_or_default().mul_f64(fastrand::f64())).unwrap_or(now);
        let (task, unrecorded, superseded, config_maps) = Default::default();
        Self { uid: model.uid(), goal, history: History::new(checked_at), task, unrecorded, superseded, config_maps }
    }

    fn start(&mut self, work: Work, context: &Arc<Context>, model: &Arc<Model>, damage: Damage, now: Instant) {
        let span = info_span!(parent: None, "work", namespace = model.home(), model = model.name_any());
        let (context, model, goal) = (context.clone(), model.clone(), self.goal.clone());
        let (sender, outcome) = oneshot::channel();
        let task = async move {
            // Boxed, so that thousands of tasks can wait in line and stay small.
            let outcome = match work {
                Work::Build => {
                    let _slot = context.attempts.enter(model.home()).await;
                    let built = guarded(Box::pin(attempt::run(&context, &model, &goal, damage))).await;
                    Outcome::Built(Box::new(built))
                }
                Work::Restore => {
                    let _slot = context.restorations.enter(model.home()).await;
                    Outcome::Restored(guarded(Box::pin(restore::run(&context, &model))).await)
                }
            };
            let _ = sender.send(outcome);
            context.cache.wake(model.key());
        };
        self.task = Some((AbortOnDropHandle::new(tokio::spawn(task.instrument(span))), outcome));
        self.history.running = Some((work, now));
    }

    fn collect_outcome(&mut self, context: &Arc<Context>, model: &Arc<Model>, now: Instant) {
        let Some(outcome) = self.task.as_mut().and_then(|(_, outcome)| outcome.try_recv().ok()) else { return };
        let history = &mut self.history;
        (self.task, history.running) = (None, None);
        match outcome {
            Outcome::Built(mut result) => {
                history.checked_at = now;
                history.failures = if result.is_ok() { 0 } else { history.failures.saturating_add(1) };
                if let Ok(published) = &mut *result {
                    self.config_maps.append(&mut published.config_maps);
                    history.beyond_repair = false;
                }
                self.unrecorded = Some(result);
            }
            Outcome::Restored(result) => {
                history.restorations = history.restorations.saturating_add(1);
                history.restore_at = Some(now + back_off(history.restorations, fastrand::f64()));
                context.metrics.count_restoration(result.is_ok());
                match result {
                    Ok(mut versions) => self.config_maps.append(&mut versions),
                    Err(failure) => {
                        // A build shows the obstacle in the status, if it doesn't pass by itself.
                        history.beyond_repair = failure.reason == Reason::ArtifactLost || history.restorations >= 3;
                        if history.restorations == 1 {
                            let (context, model) = (context.clone(), model.clone());
                            tokio::spawn(async move {
                                tell(&context, &model, EventType::Warning, "RestoreFailed", &failure.message).await;
                            });
                        }
                    }
                }
            }
        }
    }
}

/// A bug that one Model sets off must not leave it waiting for ever.
async fn guarded<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let result = std::panic::AssertUnwindSafe(work).catch_unwind().await;
    result.unwrap_or_else(|_| Err(failure!(BuildFailed, "the controller hit a bug: see its log")))
}

/// The status after a build.
fn conclude(old: &ModelStatus, goal: &Goal, result: &Result<Published>, damage: Damage) -> ModelStatus {
    let failure = match result {
        Ok(published) => return conditions::succeeded(published.status.clone(), goal),
        Err(failure) => failure,
    };
    let was_lost = old.ready().is_some_and(|ready| ready.reason == "ArtifactLost");
    let was_rebuild = old.answers(goal) && (old.is_ready() || was_lost) && failure.reason != Reason::PublishFailed;
    match damage {
        Damage::Artifact if was_rebuild => {
            let lost = failure!(ArtifactLost, "an artifact is lost, and building it again failed: {failure}");
            conditions::failed(old.clone(), goal, &lost)
        }
        // What consumers run is still served.
        Damage::File if was_rebuild => conditions::succeeded(old.clone(), goal),
        _ => conditions::failed(old.clone(), goal, failure),
    }
}

fn changed(model: &Model, mut status: ModelStatus) -> Option<Box<ModelStatus>> {
    conditions::stamp(&mut status, &model.status, Timestamp::now());
    (status != model.status).then(|| Box::new(status))
}

fn interval(context: &Context, model: &Model) -> Option<Duration> {
    let spec = model.spec.as_ref().ok()?;
    let interval = spec.interval.as_ref()?.duration().ok()?.max(context.options.min_interval);
    spec.files().iter().any(|(_, source)| source.url.is_some() && source.digest.is_none()).then_some(interval)
}

fn damage(context: &Context, model: &Model, versions: &mut Versions) -> Damage {
    let of_device = model.status.devices.iter().map(|device| {
        if !context.store.contains(&device.artifact.digest) {
            Damage::Artifact
        } else if !config_maps::is_intact(context, model, device, versions) {
            Damage::ConfigMap
        } else {
            Damage::None
        }
    });
    let mut files = model.status.devices.iter().flat_map(|device| &device.files);
    let of_files = files.any(|file| !context.store.contains(&file.digest)).then_some(Damage::File);
    of_device.chain(of_files).max().unwrap_or(Damage::None)
}

/// Logs an outcome, and leaves an Event.
async fn tell(context: &Context, model: &Model, kind: EventType, reason: &str, message: &str) {
    info!(parent: None, namespace = model.home(), model = model.name_any(), reason, "{message}");
    let note = Some(conditions::shorten(message, 1024));
    let event = Event { type_: kind, reason: reason.into(), note, action: "Build".into(), secondary: None };
    // Only changes are told, so a lasting recorder would remember every Event for nothing.
    let recorder = Recorder::new(context.client.clone(), "modelkiln".into());
    if let Err(error) = recorder.publish(&event, &model.object_ref(&())).await {
        warn!(%error, "can't record an Event");
    }
}
