//! The Helm chart, and the files that are generated for it.

use std::fs;

use serde_json::json;

use crate::{
    common::{kiln, project, stdout, tool},
    stage::Stage,
};

#[test]
fn the_committed_crds_are_those_that_kiln_prints() {
    let printed = stdout(kiln().arg("crds"));
    for folder in ["crds", "charts/modelkiln/files"] {
        let read = |kind| format!("---\n{}", fs::read_to_string(project(&format!("{folder}/{kind}.yaml"))).unwrap());
        assert!(["models", "deviceprofiles"].map(read).concat() == printed, "run scripts/generate-crds");
    }
}

#[test]
fn with_every_option_on_the_chart_is_admitted_and_kiln_takes_its_flags() {
    let stage = Stage::new("chart");
    let values = json!({
        "replicas": 2,
        "crds": {"install": false},
        "scope": {"namespaceSelector": "team in (a, b)", "modelSelector": "!canary"},
        "sources": {"allow": ["10.0.0.0/8", "registry.internal"]},
        "builds": {"mode": "job", "job": {"nodeSelector": {"pool": "builds"}}},
        "store": {"configMapLimit": 0, "s3": {"url": "s3://b/p", "endpoint": "http://s3", "region": "r", "secretName": "s"}},
        "proxy": {"https": "http://proxy:3128", "noProxy": ".svc,10.0.0.0/8"},
        "caBundle": {"configMap": "ca"},
        "networkPolicy": {"enabled": true, "egress": [{"ports": [{"port": 443}]}]},
        "image": {"pullSecrets": ["pull"]},
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, values.to_string()).unwrap();
    let mut helm = tool("kube", "helm");
    helm.args(["template", "kiln", "-n", "chart", "-f"]).arg(file.path()).arg(project("charts/modelkiln"));
    stage.cluster.apply(&stdout(&mut helm));

    let deployment = stage.get("deployment/kiln-modelkiln");
    let arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"].as_array().unwrap().iter();
    let arguments = arguments.map(|argument| argument.as_str().unwrap().replace("$(POD_IP)", "127.0.0.1"));
    let refusal = kiln().args(arguments).env("KUBECONFIG", "/nonexistent").output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("can't find a cluster"), "{refusal:?}");
    assert!(!helm.args(["--set", "builds.mod=job"]).output().unwrap().status.success());
}
