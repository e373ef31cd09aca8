//! A check file. One array is put in an archive first, since no mutation would get past the archive's checksum.
#![no_main]

use std::io::{Cursor, Write};

use modelkiln_fuzz::{Build, graph_of};
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

fn archive_of(array: &[u8]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    archive.start_file("x.npy", SimpleFileOptions::default().compression_method(CompressionMethod::Stored)).unwrap();
    archive.write_all(array).unwrap();
    archive.finish().unwrap().into_inner()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut build = Build::default();
    build.file("source", graph_of("Tanh"));
    build.request.outputs.push("y".into());
    let file = if data.starts_with(b"PK") { data.to_vec() } else { archive_of(data) };
    build.request.check = Some(build.file("check.npz", file));
    build.run();
});
