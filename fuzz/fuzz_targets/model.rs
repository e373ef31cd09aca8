//! A model in one file: ONNX, TFLite, or a binary or text GraphDef, as its content says.
#![no_main]

use modelkiln_fuzz::Build;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let build = Build::default();
    build.file("source", data);
    build.run();
});
