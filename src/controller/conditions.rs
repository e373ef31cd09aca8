//! The statuses that a Model can be given, as pure functions of the one that it has.

use std::time::Duration;

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

use crate::{
    api::{ModelStatus, Summary},
    failure::{Failure, Step},
};

const READY: &str = "Ready";
const RECONCILING: &str = "Reconciling";
const STALLED: &str = "Stalled";
const PROGRESSING: &str = "Progressing";
const SUCCEEDED: &str = "Succeeded";
const MAX_MESSAGE_BYTES: usize = 4096;

const STEPS: [(Step, &str); 4] = [
    (Step::SourceReady, "every file is fetched"),
    (Step::Compiled, "every artifact is built"),
    (Step::WithinBudget, "every budget holds"),
    (Step::Published, "every artifact is stored"),
];

/// All that asks for a new attempt when it changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Goal {
    pub generation: i64,
    pub requested_at: Option<String>,
    pub references: Option<String>,
}

pub(super) trait StatusExt {
    fn condition(&self, kind: &str) -> Option<&Condition>;
    /// Whether an attempt at this goal has finished, well or badly.
    fn answers(&self, goal: &Goal) -> bool;

    fn ready(&self) -> Option<&Condition> {
        self.condition(READY)
    }

    fn is_ready(&self) -> bool {
        self.ready().is_some_and(|ready| ready.status == "True")
    }

    fn is_reconciling(&self) -> bool {
        self.condition(RECONCILING).is_some()
    }

    fn is_stalled(&self) -> bool {
        self.condition(STALLED).is_some()
    }

    fn announces(&self, goal: &Goal) -> bool {
        self.condition(RECONCILING).is_some_and(|found| found.observed_generation == Some(goal.generation))
    }
}

impl StatusExt for ModelStatus {
    fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == kind)
    }

    fn answers(&self, goal: &Goal) -> bool {
        self.observed_generation == Some(goal.generation)
            && self.observed_references == goal.references
            && (goal.requested_at.is_none() || self.last_handled_requested_at == goal.requested_at)
    }
}

/// `status` already describes the new build.
pub(super) fn succeeded(status: ModelStatus, goal: &Goal) -> ModelStatus {
    let devices = status.devices.iter().map(|device| device.name.as_str()).collect::<Vec<_>>().join(",");
    let slowest = status.devices.iter().map(|device| device.cost.latency_micros).max().unwrap_or_default();
    let source = status.source.clone().unwrap_or_default();
    let message = format!("built from {} {:.19}", source.format, source.digest);
    let mut conditions = vec![condition(READY, "True", SUCCEEDED, &message, goal)];
    conditions.extend(steps_before(None, goal));
    let summary = Some(Summary { devices, latency: format!("{:.1?}", Duration::from_micros(slowest)) });
    ModelStatus { summary, ..concluded(status, goal, conditions) }
}

/// The last good build stays. Steps after the one that failed have no condition.
pub(super) fn failed(status: ModelStatus, goal: &Goal, Failure { reason, message }: &Failure) -> ModelStatus {
    let (name, step) = (format!("{reason:?}"), reason.step());
    let mut conditions = vec![condition(READY, "False", &name, message, goal)];
    conditions.extend(steps_before(Some(step), goal));
    conditions.push(condition(&format!("{step:?}"), "False", &name, message, goal));
    conditions.push(match reason.is_transient() {
        true => condition(RECONCILING, "True", "Retrying", "the last attempt failed, and will be repeated", goal),
        false => condition(STALLED, "True", &name, message, goal),
    });
    concluded(status, goal, conditions)
}

/// A generation that is published stays Ready while it is looked at again.
pub(super) fn progressing(mut status: ModelStatus, goal: &Goal) -> ModelStatus {
    let message = "fetching and building";
    if status.observed_generation != Some(goal.generation) {
        status.conditions = vec![condition(READY, "Unknown", PROGRESSING, message, goal)];
    }
    status.conditions.retain(|condition| ![RECONCILING, STALLED].contains(&condition.type_.as_str()));
    status.conditions.push(condition(RECONCILING, "True", PROGRESSING, message, goal));
    status
}

pub(super) fn settled(mut status: ModelStatus) -> ModelStatus {
    status.conditions.retain(|condition| condition.type_ != RECONCILING && condition.reason != PROGRESSING);
    status
}

/// Dates the conditions whose truth differs from that in `old`.
pub(super) fn stamp(new: &mut ModelStatus, old: &ModelStatus, now: Timestamp) {
    for condition in &mut new.conditions {
        let before = old.condition(&condition.type_).filter(|before| before.status == condition.status);
        condition.last_transition_time = before.map_or(Time(now), |before| before.last_transition_time.clone());
    }
}

pub(super) fn shorten(message: &str, max_bytes: usize) -> String {
    match message.len() <= max_bytes {
        true => message.into(),
        false => format!("{}…", &message[..message.floor_char_boundary(max_bytes - '…'.len_utf8())]),
    }
}

fn concluded(status: ModelStatus, goal: &Goal, conditions: Vec<Condition>) -> ModelStatus {
    ModelStatus {
        conditions,
        observed_generation: Some(goal.generation),
        observed_references: goal.references.clone(),
        last_handled_requested_at: goal.requested_at.clone().or(status.last_handled_requested_at),
        ..status
    }
}

fn steps_before(end: Option<Step>, goal: &Goal) -> impl Iterator<Item = Condition> {
    let passed = STEPS.into_iter().take_while(move |&(step, _)| Some(step) != end);
    passed.map(|(step, message)| condition(&format!("{step:?}"), "True", SUCCEEDED, message, goal))
}

fn condition(kind: &str, status: &str, reason: &str, message: &str, goal: &Goal) -> Condition {
    Condition {
        type_: kind.into(),
        status: status.into(),
        reason: reason.into(),
        message: shorten(message, MAX_MESSAGE_BYTES),
        observed_generation: Some(goal.generation),
        last_transition_time: Time(Timestamp::UNIX_EPOCH),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::DeviceStatus, failure::failure};

    const GOAL: Goal = Goal { generation: 1, requested_at: None, references: None };

    fn brief(status: &ModelStatus) -> String {
        status.conditions.iter().map(|c| format!("{}={}", c.type_, c.status)).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_failure_shows_in_its_step_and_keeps_the_last_good_build() {
        let good = succeeded(ModelStatus { devices: vec![DeviceStatus::default()], ..Default::default() }, &GOAL);
        assert_eq!(brief(&good), "Ready=True SourceReady=True Compiled=True WithinBudget=True Published=True");
        let bad = failed(good.clone(), &Goal { generation: 2, ..GOAL }, &failure!(OverBudget, "too slow"));
        assert_eq!(brief(&bad), "Ready=False SourceReady=True Compiled=True WithinBudget=False Stalled=True");
        assert_eq!(bad.devices, good.devices);
        let retried = failed(bad, &GOAL, &failure!(FetchFailed, "404"));
        assert_eq!(brief(&retried), "Ready=False SourceReady=False Reconciling=True");
    }

    #[test]
    fn failing_again_in_the_same_way_changes_nothing() {
        let fail = |old: &ModelStatus, second| {
            let mut new = failed(old.clone(), &GOAL, &failure!(FetchFailed, "404"));
            stamp(&mut new, old, Timestamp::from_second(second).unwrap());
            new
        };
        let first = fail(&ModelStatus::default(), 100);
        assert_eq!(first.conditions[0].last_transition_time.0.as_second(), 100);
        assert_eq!(fail(&first, 200), first);
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        assert_eq!(shorten("ééééé", 8), "éé…");
    }
}
