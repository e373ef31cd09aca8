//! Leader election on a Lease. As in client-go, it trusts no other machine's clock, and a leader that can't renew
//! steps down before anyone else may take over.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, ResourceExt};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};
use tracing::warn;

const LEASE_DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
pub(super) const RETRY_PERIOD: Duration = Duration::from_secs(2);
/// Where the holder can be asked for artifacts.
const URL_ANNOTATION: &str = "modelkiln.dev/leader-url";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Leader,
    Standby { leader_url: Option<String> },
}

pub(super) struct Candidate {
    api: Api<Lease>,
    name: String,
    identity: String,
    url: String,
    /// The Lease's last resource version, and when it was first seen.
    seen: (Option<String>, Instant),
}

impl Candidate {
    pub fn new(api: Api<Lease>, name: String, url: String) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "kiln".into());
        Self { api, name, identity: format!("{host}_{:016x}", fastrand::u64(..)), url, seen: (None, Instant::now()) }
    }

    /// Keeps `role` true, until the future is dropped.
    pub async fn campaign(&mut self, role: &watch::Sender<Role>) {
        let announce = |new: Role| role.send_if_modified(|old| std::mem::replace(old, new.clone()) != new);
        let mut term_ends = None;
        loop {
            let start = Instant::now();
            match timeout_at(term_ends.unwrap_or(start + RENEW_DEADLINE), self.claim()).await {
                Ok(Ok(found)) => {
                    term_ends = (found == Role::Leader).then_some(start + RENEW_DEADLINE);
                    announce(found);
                }
                Ok(Err(kube::Error::Api(lost_race))) if lost_race.code == 409 => {}
                Ok(Err(error)) => warn!(%error, lease = self.name, "can't reach the Lease"),
                Err(_) => warn!(lease = self.name, "the API server didn't answer in time"),
            }
            if term_ends.take_if(|end| *end <= Instant::now() + RETRY_PERIOD).is_some() {
                announce(Role::Standby { leader_url: None });
            }
            sleep(RETRY_PERIOD.mul_f64(1.0 - fastrand::f64() / 5.0)).await;
        }
    }

    /// Lets a standby take over at once.
    pub async fn resign(&self) {
        let release = async {
            let mut lease = self.api.get(&self.name).await?;
            if let Some(spec) = lease.spec.as_mut().filter(|spec| spec.holder_identity.as_ref() == Some(&self.identity))
            {
                spec.holder_identity = None;
                self.api.replace(&self.name, &Default::default(), &lease).await?;
            }
            Ok::<_, kube::Error>(())
        };
        if !matches!(timeout(RETRY_PERIOD, release).await, Ok(Ok(()))) {
            warn!(lease = self.name, "can't release the Lease: it will expire");
        }
    }

    /// Takes or renews the Lease if that is allowed. The resource version settles races.
    async fn claim(&mut self) -> kube::Result<Role> {
        let found = self.api.get_opt(&self.name).await?;
        let (exists, mut lease) = (found.is_some(), found.unwrap_or_default());
        if lease.metadata.resource_version != self.seen.0 {
            self.seen = (lease.resource_version(), Instant::now());
        }
        let old = lease.spec.take().unwrap_or_default();
        let holder = old.holder_identity.as_deref().unwrap_or_default();
        let renewing = holder == self.identity;
        if !renewing && !holder.is_empty() && self.seen.1.elapsed() < LEASE_DURATION {
            return Ok(Role::Standby { leader_url: lease.annotations().get(URL_ANNOTATION).cloned() });
        }

        let now = Some(MicroTime(Timestamp::now()));
        lease.metadata.name = Some(self.name.clone());
        lease.annotations_mut().insert(URL_ANNOTATION.into(), self.url.clone());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(LEASE_DURATION.as_secs() as i32),
            acquire_time: if renewing { old.acquire_time } else { now.clone() },
            renew_time: now,
            lease_transitions: Some(old.lease_transitions.map_or(0, |count| count.saturating_add((!renewing).into()))),
            ..LeaseSpec::default()
        });
        match exists {
            true => self.api.replace(&self.name, &Default::default(), &lease).await?,
            false => self.api.create(&Default::default(), &lease).await?,
        };
        Ok(Role::Leader)
    }
}
