use std::{ffi::OsString, fs, path::PathBuf, process::Command};

use serde_json::Value;
use tempfile::TempDir;

use super::{digits, kiln, stdout};

/// A user's working folder and environment. Arguments are given as one line, split at spaces.
pub struct Desk {
    dir: TempDir,
    pub environment: Vec<(&'static str, OsString)>,
}

impl Desk {
    /// It holds `digits.onnx`.
    pub fn with_digits() -> Self {
        let desk = Self { dir: TempDir::new().unwrap(), environment: Vec::new() };
        desk.write("digits.onnx", digits());
        desk
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn kiln(&self, arguments: &str) -> Command {
        let mut command = kiln();
        command.current_dir(&self.dir).env("HOME", self.dir.path()).envs(self.environment.clone());
        command.args(arguments.split_whitespace());
        command
    }

    /// Compiles into `out`, and gives the report.
    pub fn compile(&self, arguments: &str) -> Value {
        serde_json::from_str(&stdout(&mut self.kiln(&format!("compile -o out --json {arguments}")))).unwrap()
    }

    /// Asserts status 1, the reason, part of the message, and that nothing but the reports is written.
    #[track_caller]
    pub fn refuses(&self, arguments: &str, reason: &str, saying: &str) -> String {
        let output = self.kiln(&format!("compile -o refused {arguments}")).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{message}");
        let report: Value = serde_json::from_slice(&self.read("refused/report.json")).unwrap();
        assert_eq!(report["reason"], reason, "{message}");
        assert!(message.contains(saying), "{message}");
        assert_eq!(fs::read_dir(self.path("refused")).unwrap().count(), 2);
        message
    }
}
