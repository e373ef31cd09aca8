//! A file of decompositions, for a model that calls its function `Custom`.
#![no_main]

use modelkiln_fuzz::{Build, graph_of};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut build = Build::default();
    build.file("source", graph_of("Custom"));
    build.request.outputs.push("y".into());
    build.request.decompositions = Some(build.file("ops.kir", data));
    build.run();
});
