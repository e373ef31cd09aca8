//! A device profile, and a build for it.
#![no_main]

use modelkiln_compiler::Profile;
use modelkiln_fuzz::{Build, graph_of};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok((_, profile)) = Profile::from_yaml(text) else { return };
    let mut build = Build::default();
    build.file("source", graph_of("Tanh"));
    build.request.outputs.push("y".into());
    build.request.devices[0].profile = profile;
    build.run();
});
