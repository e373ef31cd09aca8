//! `kiln`: the command line and the Kubernetes controller of modelkiln.

mod api;
mod cli;
mod publish;
mod source;

fn main() -> std::process::ExitCode {
    cli::run()
}
