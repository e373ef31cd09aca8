//! Runs the compiler away from the controller, in a child process or a Kubernetes Job.
//!
//! Both run `kiln build` on a folder that holds a [`Task`] and its downloads, and leave their verdict in `out/`.
//! Neither is given a credential for a source, an output or the store.

pub(crate) mod child;
pub(crate) mod job;
mod task;
mod transfer;

use std::{io, path::PathBuf, process::ExitCode};

use crate::failure::{Failure, failure};

pub(crate) use self::task::{Built, InputFile, OUT, Task, read_verdict};

/// Runs one of the controller's builds.
#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The folder to work in.
    #[arg(long)]
    dir: PathBuf,
    /// In a child process: the most memory to allocate, in bytes.
    #[arg(long)]
    memory: Option<u64>,
    /// In a Job: where to get the task, and to send the result.
    #[arg(long, requires = "token_file")]
    url: Option<String>,
    /// In a Job: the token for that address.
    #[arg(long)]
    token_file: Option<PathBuf>,
}

/// A refusal is a verdict like any other, so the exit status tells only whether there is one.
pub(crate) fn run(options: Options) -> ExitCode {
    match work(&options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn work(options: &Options) -> io::Result<()> {
    // Relative paths keep messages the same from one attempt to the next.
    std::env::set_current_dir(&options.dir)?;
    if let Some(bytes) = options.memory {
        child::confine(bytes)?;
    }
    match options.url.as_deref().zip(options.token_file.as_deref()) {
        Some((url, token_file)) => transfer::around(url, token_file, task::perform),
        None => task::perform(),
    }
}

fn out_of_memory(limit: u64) -> Failure {
    failure!(OutOfMemory, "the build needs more than {} MiB: raise the controller's --build-memory", limit >> 20)
}
