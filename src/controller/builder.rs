//! Gets the result of a task: from an equal one if there was any, else by running the compiler within the limits.

use std::{
    collections::HashMap,
    path::Path,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use tokio::sync::Semaphore;
use walkdir::WalkDir;

use super::{Options, cache::Model, lock, metrics::Metrics, publish::store_failed, queue::FairQueue};
use crate::{
    build::{
        Built, OUT, Task, child,
        job::{Jobs, Order},
        read_verdict,
    },
    failure::{Reason, Result, failure},
    store::{Digest, Hold, Store},
};

pub(super) struct Builder {
    pub queue: FairQueue,
    pub jobs: Option<Jobs>,
    store: Arc<Store>,
    metrics: Arc<Metrics>,
    memory: u64,
    /// A child process gets at least this much.
    share: u64,
    /// In MiB. Children share one budget, since under cgroup v2 one overrun kills the whole container.
    free_memory: Semaphore,
    under_way: Mutex<HashMap<Digest, Weak<tokio::sync::Mutex<()>>>>,
}

impl Builder {
    pub fn new(options: &Options, jobs: Option<Jobs>, store: Arc<Store>, metrics: Arc<Metrics>) -> Self {
        let (slots, memory) = (options.max_builds(), options.build_memory);
        let share = if jobs.is_some() { 0 } else { memory / slots as u64 };
        let free_memory = Semaphore::new(mebibytes(memory) as usize);
        Self {
            queue: FairQueue::new(slots),
            jobs,
            store,
            metrics,
            memory,
            share,
            free_memory,
            under_way: Mutex::default(),
        }
    }

    /// A tenant can tamper with its Jobs, so their results stay in its namespace.
    pub fn key(&self, model: &Model, task: &Task) -> Digest {
        task.key(if self.jobs.is_some() { model.home() } else { "" })
    }

    pub fn hand_over(&self, yes: bool) {
        self.jobs.iter().for_each(|jobs| jobs.hand_over(yes));
    }

    /// `dir` has the task's downloads. Only the compiler's own time counts against `time`.
    pub async fn build(&self, model: &Model, task: &Task, dir: &Path, time: Duration) -> Result<(Built, Vec<Hold>)> {
        let key = self.key(model, task);
        let turn = self.turn_for(key);
        let _only_builder = turn.lock().await;
        if let Some(known) = self.recall(key) {
            self.metrics.reused.inc();
            return known;
        }

        task.write(dir).map_err(store_failed)?;
        let slot = self.queue.enter(model.home()).await;
        let (mut time, memory) = (time, estimate_memory(dir).max(self.share).min(self.memory));
        let verdict = match self.run(model, task, dir, memory, &mut time).await {
            Err(failure) if failure.reason == Reason::OutOfMemory && memory < self.memory => {
                self.run(model, task, dir, self.memory, &mut time).await
            }
            verdict => verdict,
        };
        drop(slot);

        let result = match verdict {
            Ok(built) => self.keep(built, &dir.join(OUT)).await,
            Err(failure) => Err(failure),
        };
        // Other failures depend on the limits, or on luck.
        let lasts =
            |reason: Reason| !reason.is_transient() && ![Reason::OutOfMemory, Reason::SourceTooLarge].contains(&reason);
        if result.as_ref().err().is_none_or(|failure| lasts(failure.reason)) {
            self.store.remember(key, &result.as_ref().map(|(built, _)| built));
        }
        result
    }

    fn turn_for(&self, key: Digest) -> Arc<tokio::sync::Mutex<()>> {
        let mut under_way = lock(&self.under_way);
        under_way.retain(|_, turn| turn.strong_count() > 0);
        let turn = under_way.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        under_way.insert(key, Arc::downgrade(&turn));
        turn
    }

    fn recall(&self, key: Digest) -> Option<Result<(Built, Vec<Hold>)>> {
        match self.store.recall::<Result<Built>>(key)? {
            Ok(built) => {
                let digests = built.devices.iter().flat_map(|device| device.digests());
                let holds = digests.map(|digest| self.store.hold(digest)).collect::<Option<_>>()?;
                Some(Ok((built, holds)))
            }
            Err(refusal) => Some(Err(refusal)),
        }
    }

    /// One run of the compiler. It takes what it used off `time`.
    async fn run(&self, model: &Model, task: &Task, dir: &Path, memory: u64, time: &mut Duration) -> Result<Built> {
        let reserved = if self.jobs.is_some() { 0 } else { mebibytes(memory) };
        let _reserved = self.free_memory.acquire_many(reserved).await;
        let (mut run, start, timeout) = (self.metrics.start_build(), Instant::now(), *time);
        let work = async {
            let Some(jobs) = &self.jobs else { return child::run(dir, memory).await };
            let order =
                Order { namespace: model.home(), owner: model.as_owner(), key: self.key(model, task), memory, timeout };
            jobs.run(order, dir, self.store.workspace().map_err(store_failed)?).await
        };
        let verdict = match tokio::time::timeout(timeout, work).await {
            Ok(ended) => ended.and_then(|()| read_verdict(dir, task)),
            Err(_) if self.jobs.is_some() => {
                Err(failure!(TimedOut, "the Job outlasted spec.timeout: raise it, or see whether the Job's Pod starts"))
            }
            Err(_) => Err(failure!(TimedOut, "the build outlasted spec.timeout: raise it")),
        };
        *time = time.saturating_sub(start.elapsed());
        run.result = verdict.as_ref().map_or_else(|failure| format!("{:?}", failure.reason), |_| "Succeeded".into());
        verdict
    }

    /// Moves a build's files into the store, and fills in their digests.
    async fn keep(&self, mut built: Built, out: &Path) -> Result<(Built, Vec<Hold>)> {
        let mut stored = HashMap::new();
        for device in &mut built.devices {
            let model = format!("{}.tflite", device.name);
            // The devices share their reports.
            for name in device.files.iter().map(|file| &file.name).chain([&model]) {
                if !stored.contains_key(name) {
                    stored.insert(name.clone(), self.store.put(&out.join(name)).await.map_err(store_failed)?);
                }
            }
            (device.artifact.digest, device.artifact.size) = (stored[&model].digest.to_string(), stored[&model].size);
            device.files.iter_mut().for_each(|file| file.digest = stored[&file.name].digest.to_string());
        }
        Ok((built, stored.into_values().map(|blob| blob.hold).collect()))
    }
}

fn mebibytes(bytes: u64) -> u32 {
    (bytes >> 20).try_into().unwrap_or(u32::MAX)
}

/// A first guess from the size of the downloads. A build that needs more runs again with the most that there is.
fn estimate_memory(dir: &Path) -> u64 {
    let files = WalkDir::new(dir).into_iter().flatten().flat_map(|entry| entry.metadata());
    let bytes: u64 = files.filter(|file| file.is_file()).map(|file| file.len()).sum();
    (256 + 6 * (bytes >> 20)) << 20
}
