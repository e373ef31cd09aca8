//! What the fuzz targets share. They go through the public entry point, so whatever a parser accepts also meets the
//! passes, the writer and the self-check. Any refusal is fine; a panic, a hang or a huge allocation is a finding.

use std::{fs, path::PathBuf};

use modelkiln_compiler::{Device, Profile, Reason, Request, compile};
use tempfile::TempDir;

/// A text GraphDef: `y = op(x)`, on a float32 `[1,4]`.
pub fn graph_of(op: &str) -> String {
    format!(
        r#"node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }}
                   attr {{ key: "shape" value {{ shape {{ dim {{ size: 1 }} dim {{ size: 4 }} }} }} }} }}
           node {{ name: "y" op: "{op}" input: "x" }}"#
    )
}

/// One build, in a folder of its own.
pub struct Build {
    folder: TempDir,
    pub request: Request,
}

impl Default for Build {
    fn default() -> Self {
        thread_local!(static CPU: Profile = Profile::builtin("cpu").unwrap());
        let mut request = Request::default();
        request.devices.push(Device::new("cpu", CPU.with(Profile::clone)));
        Self { folder: tempfile::tempdir().unwrap(), request }
    }
}

impl Build {
    pub fn file(&self, name: &str, data: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, data).unwrap();
        path
    }

    /// Compiles the file or folder called `source`. Without a `check` file, a failed check is the compiler's fault.
    pub fn run(&self) {
        let folder = self.folder.path();
        if let Err(error) = compile(&folder.join("source"), &self.request, &folder.join("out"), &()) {
            assert!(error.reason != Reason::CheckFailed || self.request.check.is_some(), "{error}");
        }
    }
}
