use std::{fs, path::PathBuf, process::Command};

use tempfile::{NamedTempFile, TempDir};

use super::{kiln, project, stdout};

/// A control plane without a node, with the CRDs installed.
pub struct Cluster {
    dir: TempDir,
}

impl Cluster {
    pub fn start() -> Self {
        let cluster = Self { dir: TempDir::new().unwrap() };
        stdout(&mut cluster.script("up"));
        cluster.apply(&stdout(kiln().arg("crds")));
        stdout(cluster.kubectl().args(["wait", "--for=condition=Established", "crd", "--all"]));
        cluster
    }

    /// An administrator's.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.path().join("kubeconfig")
    }

    pub fn kubectl(&self) -> Command {
        let mut command = Command::new("bash");
        command.args(["-c", r#". "$0/env" && exec kubectl "$@""#]).arg(self.dir.path());
        command
    }

    /// Applies YAML or JSON.
    pub fn apply(&self, manifest: &str) {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, manifest).unwrap();
        stdout(self.kubectl().args(["apply", "-f"]).arg(file.path()));
    }

    fn script(&self, verb: &str) -> Command {
        let mut command = Command::new(project("scripts/cluster"));
        command.arg(verb).arg(self.dir.path());
        command
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.script("down").status();
    }
}
