//! Recognises a model by its content, and says what a file is when it isn't one.

use std::{
    fs::{self, File},
    io::{self, Cursor},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use itertools::Itertools;
use prost::encoding::{WireType, decode_key, decode_varint};

use crate::{
    Error, Result,
    error::{ensure, error, refuse},
};

const MAX_DEPTH: usize = 16;
const MAX_FILES: usize = 100_000;
const NAMES_SHOWN: usize = 8;
const SAVED_MODEL_FILES: [&str; 2] = ["saved_model.pb", "saved_model.pbtxt"];
const FORMATS: &str = "SavedModel, GraphDef, ONNX or TFLite";

pub(crate) enum Source {
    /// The folder.
    SavedModel(PathBuf),
    GraphDef(Bytes),
    TextGraphDef(Bytes),
    /// External data lies within `folder`.
    Onnx {
        bytes: Bytes,
        folder: PathBuf,
    },
    Tflite(Bytes),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Content {
    SavedModel,
    GraphDef,
    TextGraphDef,
    Onnx,
    Tflite,
    /// It stands where a model was meant to be: what it is, and what to do.
    Mistaken(&'static str),
    /// Likewise, but it is no surprise to find one beside a model.
    Other(&'static str),
}

const EMPTY: Content = Content::Other("is empty: download or export it again");
const HTML: Content = Content::Other("is an HTML web page: use the address of the raw file, and check its credentials");
const XML: Content = Content::Other("is XML, perhaps a server's error: check the address and its credentials");
const JSON: Content =
    Content::Other("is JSON, perhaps a server's error or a model's configuration: give the model file itself");
const ARCHIVE: Content = Content::Other("is an archive with no model at its top: unpack it, and give the model inside");
const NUMPY: Content = Content::Other("holds NumPy arrays: pass it with --calibration or --check, and give a model");
const UNKNOWN: Content = Content::Other("is not a SavedModel, GraphDef, ONNX or TFLite model, or is damaged");
const LFS: Content = Content::Mistaken("is a Git LFS pointer: run `git lfs pull` to get the model itself");
const KERAS: Content = Content::Mistaken(
    "is a Keras training file (.keras or .h5): load it, export a SavedModel with model.export(\"folder\"), and give that",
);
const TORCH: Content = Content::Mistaken(
    "is a PyTorch checkpoint or another pickle: load the model, export it with torch.onnx.export, and give the .onnx file",
);
const WEIGHTS: Content = Content::Mistaken(
    "holds weights with no graph (safetensors or GGUF): load the model, export it to ONNX, and give the .onnx file",
);
const CHECKPOINT: Content = Content::Mistaken(
    "is part of a TensorFlow checkpoint: restore it, export a SavedModel or a frozen GraphDef, and give that",
);
const ORT: Content =
    Content::Mistaken("is in ONNX Runtime's own .ort format: give the .onnx file that it was made from");

pub(crate) fn detect(path: &Path) -> Result<Source> {
    let file = if path.is_dir() { only_model(path)? } else { path.to_owned() };
    let (bytes, name) = (map(&file)?, file.file_name().unwrap_or_default());
    let folder = file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")).to_owned();
    Ok(match (content(&bytes), SAVED_MODEL_FILES.iter().any(|known| name == *known)) {
        (Content::SavedModel | UNKNOWN, true) => Source::SavedModel(folder),
        (Content::SavedModel, false) => refuse!(
            InvalidModel,
            "{name:?} is the graph of a SavedModel, or a model that is cut short: give the whole SavedModel folder, \
             with saved_model.pb and variables/"
        ),
        (Content::GraphDef, _) => Source::GraphDef(bytes),
        (Content::TextGraphDef, _) => Source::TextGraphDef(bytes),
        (Content::Onnx, _) => Source::Onnx { bytes, folder },
        (Content::Tflite, _) => Source::Tflite(bytes),
        (Content::Mistaken(what) | Content::Other(what), _) => refuse!(InvalidModel, "{name:?} {what}"),
    })
}

/// The file's bytes, read only as they are touched.
pub(crate) fn map(path: &Path) -> Result<Bytes> {
    // Opening a pipe would wait for its writer.
    let is_file = fs::metadata(path).map_err(|cause| unreadable(path, cause))?.is_file();
    ensure!(is_file, InvalidModel, "{path:?} is not a regular file");
    // SAFETY: the mapping is only read, and a source is not rewritten while it is compiled.
    let mapped = File::open(path).and_then(|file| unsafe { memmap2::Mmap::map(&file) });
    mapped.map(Bytes::from_owner).map_err(|cause| unreadable(path, cause))
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    error!(InvalidModel, "can't read {path:?}: {cause}")
}

/// The file of the one model in a folder.
fn only_model(root: &Path) -> Result<PathBuf> {
    let (mut models, mut mistaken, mut others) = (Vec::new(), Vec::new(), Vec::new());
    for file in files(root)? {
        match content(&map(&file)?) {
            _ if is_saved_model(&file) => models.push(file),
            Content::Mistaken(_) => mistaken.push(file),
            Content::Other(_) | Content::SavedModel => others.push(file),
            _ => models.push(file),
        }
    }
    let listed = |files: &[PathBuf]| {
        let names = files.iter().map(|file| file.parent().filter(|_| is_saved_model(file)).unwrap_or(file));
        let shown = names.take(NAMES_SHOWN).map(|name| format!("{:?}", name.strip_prefix(root).unwrap_or(name)));
        shown.chain((files.len() > NAMES_SHOWN).then(|| "…".into())).join(", ")
    };
    match (&models[..], &mistaken[..], &others[..]) {
        // The caller says what a lone wrong file is.
        ([file], ..) | ([], [file, ..], _) | ([], [], [file]) => Ok(file.clone()),
        ([], [], []) => refuse!(InvalidModel, "the folder is empty: give one with a {FORMATS} model"),
        ([], ..) => refuse!(InvalidModel, "there is no {FORMATS} model among {}", listed(&others)),
        _ => refuse!(
            InvalidSpec,
            "there are {} models ({}): give the path of one, or set spec.source.path",
            models.len(),
            listed(&models)
        ),
    }
}

fn is_saved_model(file: &Path) -> bool {
    SAVED_MODEL_FILES.iter().any(|name| file.ends_with(name))
}

/// In order of their paths, without what file managers leave behind. A SavedModel counts as one file.
fn files(root: &Path) -> Result<Vec<PathBuf>> {
    let (mut files, mut pending, mut seen) = (Vec::new(), vec![(root.to_owned(), 0)], 0);
    while let Some((folder, depth)) = pending.pop() {
        if let Some(file) = SAVED_MODEL_FILES.iter().map(|name| folder.join(name)).find(|file| file.is_file()) {
            files.push(file);
            continue;
        }
        for entry in fs::read_dir(&folder).map_err(|cause| unreadable(&folder, cause))? {
            let entry = entry.map_err(|cause| unreadable(&folder, cause))?;
            seen += 1;
            ensure!(
                seen <= MAX_FILES && depth <= MAX_DEPTH,
                InvalidModel,
                "the folder has over {MAX_FILES} files or {MAX_DEPTH} levels: give the path of the model itself"
            );
            match entry.file_name().as_encoded_bytes() {
                [b'.', ..] | b"__MACOSX" => {}
                _ if entry.file_type().is_ok_and(|kind| kind.is_dir()) => pending.push((entry.path(), depth + 1)),
                _ => files.extend(Some(entry.path()).filter(|path| path.is_file())),
            }
        }
    }
    files.sort();
    Ok(files)
}

fn content(bytes: &[u8]) -> Content {
    const TABLE_FOOTER: [u8; 8] = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();
    match bytes {
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => Content::Tflite,
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => ORT,
        [b'P', b'K', 3, 4, ..] => zip_content(bytes),
        [0x1f, 0x8b, ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => ARCHIVE,
        [0x89, b'H', b'D', b'F', ..] => KERAS,
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => NUMPY,
        [b'G', b'G', b'U', b'F', ..] | [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => WEIGHTS,
        [0x80, 2..=5, ..] => TORCH,
        _ if bytes.ends_with(&TABLE_FOOTER) => CHECKPOINT,
        _ => protobuf_content(bytes).unwrap_or_else(|| text_content(bytes)),
    }
}

fn zip_content(bytes: &[u8]) -> Content {
    let Ok(mut archive) = zip::ZipArchive::new(Cursor::new(bytes)) else { return UNKNOWN };
    let known = (0..archive.len().min(MAX_FILES)).find_map(|index| {
        let entry = archive.by_index_raw(index).ok()?;
        let kinds = [(".pkl", TORCH), ("archive_format", TORCH), (".weights.h5", KERAS), (".npy", NUMPY)];
        kinds.into_iter().find(|(ending, _)| entry.name_raw().ends_with(ending.as_bytes()))
    });
    known.map_or(ARCHIVE, |(_, content)| content)
}

/// Protobuf has no magic number, but the formats differ in the numbers and wire types of their first fields.
fn protobuf_content(bytes: &[u8]) -> Option<Content> {
    use WireType::{LengthDelimited as Nested, Varint};
    let top = fields(bytes).take(16).collect_vec();
    let keys = top.iter().map(|&(number, wire, _)| (number, wire)).collect_vec();
    let is_onnx_header = |key: &(u32, WireType)| matches!(key, (1 | 5, Varint) | (2..=4 | 6 | 8 | 14 | 25, Nested));
    let is_node = |&(number, _, node): &(u32, WireType, &[u8])| {
        number == 1 && matches!(fields(node).take(2).collect_vec()[..], [(1, Nested, _), (2, Nested, [_, ..])])
    };
    match keys[..] {
        _ if keys.iter().find(|key| !is_onnx_header(key)) == Some(&(7, Nested)) => Some(Content::Onnx),
        [(1, Varint), (2, Nested), ..] => Some(Content::SavedModel),
        [(1, Nested), (2, Nested), (3, Nested), ..] => Some(CHECKPOINT),
        _ => top.iter().take(3).any(is_node).then_some(Content::GraphDef),
    }
}

/// The leading fields of a message, each with its payload. The last one may be cut short.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = (u32, WireType, &[u8])> {
    std::iter::from_fn(move || {
        let ((number, wire), varint) = (decode_key(&mut rest).ok()?, decode_varint(&mut rest).ok()?);
        let len = match wire {
            WireType::Varint => 0,
            WireType::LengthDelimited => varint.min(rest.len() as u64) as usize,
            _ => return None,
        };
        Some((number, wire, rest.split_off(..len)?))
    })
}

fn text_content(bytes: &[u8]) -> Content {
    let head = String::from_utf8_lossy(&bytes[..bytes.len().min(1 << 16)]).to_lowercase();
    let mut lines = head.trim_start_matches('\u{feff}').lines().map(str::trim);
    let Some(line) = lines.find(|line| !line.is_empty() && !line.starts_with('#')) else { return EMPTY };
    let (word, rest) = line.split_at(line.find(|c: char| !c.is_ascii_alphabetic() && c != '_').unwrap_or(line.len()));
    let opens_message = rest.trim_start_matches([' ', '\t', ':']).chars().next().is_none_or(|c| "{<[".contains(c));
    match word {
        "version" if rest.contains("git-lfs") => LFS,
        "node" | "library" | "versions" if opens_message => Content::TextGraphDef,
        "saved_model_schema_version" | "meta_graphs" => Content::SavedModel,
        "" if line.starts_with('<') && (head.contains("html") || head.contains("<body")) => HTML,
        "" if line.starts_with("<?xml") => XML,
        "" if line == "{" || line.starts_with("{\"") => JSON,
        _ => UNKNOWN,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONNX: &[u8] = b"\x08\x08\x12\x02me\x3a\x00\x42\x02\x10\x11";

    fn detect_among(files: &[(&str, &[u8])]) -> Result<Source> {
        let root = tempfile::tempdir().unwrap();
        for (name, bytes) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        detect(root.path())
    }

    #[test]
    fn files_are_known_by_their_content() {
        let cases: [(&[u8], Content); 12] = [
            (ONNX, Content::Onnx),
            (b"\x08\x08\x3a\x7fcut short", Content::Onnx),
            (b"\x08\x01\x12\x00", Content::SavedModel),
            (b"\x0a\x06\x0a\x01x\x12\x01y", Content::GraphDef),
            (b"\xef\xbb\xbf# saved on Windows\r\nnode {\r\n", Content::TextGraphDef),
            (b"\x1c\0\0\0TFL3", Content::Tflite),
            (b" \n", EMPTY),
            (b"version https://git-lfs.github.com/spec/v1\n", LFS),
            (b"\n<!DOCTYPE html>", HTML),
            (b"\x10\0\0\0\0\0\0\0{\"w\":", WEIGHTS),
            (b"\x80\x02}q\0.", TORCH),
            (b"node is a word", UNKNOWN),
        ];
        for (bytes, expected) in cases {
            assert_eq!(content(bytes), expected, "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn the_one_model_in_a_folder_is_found_past_litter() {
        let files = [("a/model", ONNX), ("a/._model", ONNX), ("__MACOSX/a/model", ONNX), ("a/w.pkl", b"\x80\x02.")];
        assert!(matches!(detect_among(&files), Ok(Source::Onnx { folder, .. }) if folder.ends_with("a")));
    }

    #[test]
    fn several_models_are_listed() {
        let message = detect_among(&[("a.onnx", ONNX), ("1/saved_model.pb", b"")]).err().unwrap().message;
        assert!(message.contains(r#"2 models ("1", "a.onnx")"#), "{message}");
    }

    #[test]
    fn a_folder_without_a_model_names_the_file_that_was_meant() {
        let message = detect_among(&[("config.json", b"{\"a\":1}"), ("w.h5", b"\x89HDF")]).err().unwrap().message;
        assert!(message.contains("\"w.h5\" is a Keras"), "{message}");
    }
}
