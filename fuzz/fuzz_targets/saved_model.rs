//! A SavedModel: its three files, one after another, the first two behind their lengths in two bytes.
#![no_main]

use modelkiln_fuzz::Build;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (build, mut rest) = (Build::default(), data);
    for name in ["source/saved_model.pb", "source/variables/variables.index"] {
        let Some((&len, after)) = rest.split_first_chunk() else { return };
        let Some((file, after)) = after.split_at_checked(u16::from_le_bytes(len).into()) else { return };
        build.file(name, file);
        rest = after;
    }
    build.file("source/variables/variables.data-00000-of-00001", rest);
    build.run();
});
