//! The flags of `kiln controller`.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroUsize,
    path::PathBuf,
    time::Duration,
};

use kube::core::Selector;

use super::scope::parse_selector;
use crate::{
    api::{parse_bytes, parse_duration},
    source::Allowed,
    store::Digest,
};

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The folder for artifacts and for work in progress. Each replica needs its own.
    #[arg(long, value_name = "DIR")]
    pub store: PathBuf,
    /// The address to serve artifacts and probes on.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8080", value_parser = parse_address)]
    pub listen: SocketAddr,
    /// That address as consumers reach it. Default: http://<listen>.
    #[arg(long, value_name = "URL", value_parser = parse_base_url)]
    advertise_url: Option<String>,
    /// Serve /metrics here instead.
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    pub metrics_listen: Option<SocketAddr>,
    /// How to write logs. RUST_LOG sets their level.
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,

    /// Allow a loopback, link-local or private address, for sources and outputs. Repeatable.
    #[arg(long, value_name = "CIDR|HOST", help_heading = "Sources")]
    pub allow_source: Vec<Allowed>,
    /// The most that one source may download, or unpack to.
    #[arg(long, value_name = "SIZE", default_value = "4Gi", value_parser = parse_bytes, help_heading = "Sources")]
    pub max_source_size: u64,
    /// A shorter spec.interval is raised to this.
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = parse_duration, help_heading = "Sources")]
    pub min_interval: Duration,

    /// A longer spec.timeout is cut to this.
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_duration, help_heading = "Builds")]
    pub max_timeout: Duration,
    /// How many builds run at once. Default: the number of CPUs.
    #[arg(long, value_name = "N", help_heading = "Builds")]
    max_builds: Option<NonZeroUsize>,
    /// The memory that all child processes share, or the most that one Job gets.
    #[arg(long, value_name = "SIZE", default_value = "4Gi", value_parser = parse_bytes, help_heading = "Builds")]
    pub build_memory: u64,
    /// Run each build as a Job with this image of kiln, instead of as a child process.
    #[arg(long, value_name = "IMAGE", help_heading = "Builds")]
    pub job_image: Option<String>,
    /// Run Jobs only on nodes with this label. Repeatable.
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label, requires = "job_image", help_heading = "Builds")]
    pub job_node_selector: Vec<(String, String)>,
    /// This controller's address as Jobs reach it. Default: the advertised URL.
    #[arg(long, value_name = "URL", value_parser = parse_base_url, requires = "job_image", help_heading = "Builds")]
    pub job_callback_url: Option<String>,

    /// Keep artifacts under this s3://bucket/prefix, with the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
    #[arg(long, value_name = "URL", help_heading = "Store")]
    pub store_url: Option<String>,
    /// The address of an S3 service other than Amazon's.
    #[arg(long, value_name = "URL", requires = "store_url", help_heading = "Store")]
    pub store_endpoint: Option<String>,
    /// The bucket's region.
    #[arg(long, value_name = "NAME", requires = "store_url", help_heading = "Store")]
    pub store_region: Option<String>,
    /// The most that the artifacts may take.
    #[arg(long, value_name = "SIZE", default_value = "10Gi", value_parser = parse_bytes, help_heading = "Store")]
    pub store_limit: u64,
    /// How long an artifact stays served after the last Model let go of it, if there is room.
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_duration, help_heading = "Store")]
    pub store_retention: Duration,
    /// An artifact up to this size is also written to a ConfigMap. 0 writes none.
    #[arg(long, value_name = "SIZE", default_value = "900Ki", value_parser = parse_bytes, help_heading = "Store")]
    pub config_map_limit: u64,

    /// Act only in namespaces with these labels.
    #[arg(long, value_name = "LABELS", value_parser = parse_selector, help_heading = "Scope and replicas")]
    pub namespace_selector: Option<Selector>,
    /// Act only on Models with these labels.
    #[arg(long, value_name = "LABELS", value_parser = parse_selector, help_heading = "Scope and replicas")]
    pub model_selector: Option<Selector>,
    /// Act only while holding a Lease. A standby still serves artifacts.
    #[arg(long, help_heading = "Scope and replicas")]
    pub leader_elect: bool,
    /// The Lease's namespace. Default: that of the kubeconfig or the Pod.
    #[arg(long, value_name = "NAME", help_heading = "Scope and replicas")]
    pub lease_namespace: Option<String>,
    /// The Lease's name. Default: one for each choice of selectors.
    #[arg(long, value_name = "NAME", help_heading = "Scope and replicas")]
    lease_name: Option<String>,
    /// This replica's address as the others reach it. Default: the one that it listens on.
    #[arg(long, value_name = "IP", help_heading = "Scope and replicas")]
    peer_address: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

impl Options {
    pub(super) fn advertise_url(&self) -> String {
        self.advertise_url.clone().unwrap_or_else(|| format!("http://{}", self.listen))
    }

    pub(super) fn peer_url(&self) -> String {
        format!("http://{}", SocketAddr::new(self.peer_address.unwrap_or(self.listen.ip()), self.listen.port()))
    }

    pub(super) fn max_builds(&self) -> usize {
        self.max_builds.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get)
    }

    pub(super) fn lease_name(&self) -> String {
        match (&self.lease_name, &self.namespace_selector, &self.model_selector) {
            (Some(name), ..) => name.clone(),
            (None, None, None) => "modelkiln".into(),
            (None, namespaces, models) => format!("modelkiln-{:.10}", Digest::of(&(namespaces, models)).hex()),
        }
    }
}

/// `:8080` means every interface, as it does for other controllers.
fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.into() };
    let mut found = std::net::ToSocketAddrs::to_socket_addrs(&text).map_err(|cause| cause.to_string())?;
    found.next().ok_or_else(|| "the host has no address".into())
}

fn parse_base_url(text: &str) -> Result<String, String> {
    match url::Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(text.trim_end_matches('/').into()),
        _ => Err("write it like http://modelkiln.example.com".into()),
    }
}

fn parse_label(text: &str) -> Result<(String, String), String> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or_else(|| "write it as KEY=VALUE".into())
}
