"""The benchmark behind scripts/benchmark. It imports nothing large: a child's peak memory starts at its parent's."""

import hashlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
STANDARD = ["MobileNetV2", "EfficientNetB0", "ResNet50", "ResNet18.onnx", "Encoder.onnx"]
# Dense layers and their width: the second has the first's weights, and the third its ops.
GROWTH = {"3,000 ops": "chain-1000-100", "10× the ops": "chain-10000-32", "10× the weights": "chain-1000-316"}
TFLITE_CONVERTER = """
import sys, tensorflow as tf
converter = tf.lite.TFLiteConverter.from_saved_model(sys.argv[1], signature_keys=["serving_default"])
open("m_float32.tflite", "wb").write(converter.convert())
"""
# Its quickest setting.
ONNX2TF = "import onnx2tf; onnx2tf.convert('m.onnx', output_folder_path='.', not_use_onnxsim=True)"


class Cost(NamedTuple):
    seconds: float
    peak_mib: float


def run(*command: str | Path, folder: Path) -> Cost:
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        child = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode(errors='replace')[-2000:]}")
    return Cost(seconds, usage.ru_maxrss / 1024)


def kiln(source: Path, work: Path, *flags: str) -> Cost:
    """The median of five runs."""
    command = [Path(os.environ["KILN"]).resolve(), "compile", source, "-o", "kiln", *flags]
    return sorted(run(*map(str, command), folder=work) for _ in range(5))[2]


def peer(source: Path, work: Path) -> Cost:
    """Writes m_float32.tflite."""
    if source.is_dir():
        return run(sys.executable, "-c", TFLITE_CONVERTER, source, folder=work)
    shutil.copyfile(source, work / "m.onnx")  # onnx2tf overwrites its input
    path = f"PATH={os.environ['ONNX2TF_BIN']}:{os.environ['PATH']}"
    return run("env", path, "python", "-c", ONNX2TF, folder=work)


def files(source: Path) -> list[Path]:
    return [path for path in (source, *source.rglob("*")) if path.is_file()]


def mebibytes(source: Path) -> str:
    return f"{sum(path.stat().st_size for path in files(source)) / 2**20:.0f}"


def copy_and_hash(source: Path, work: Path) -> float:
    """The least that any compiler must do, in seconds: the median of five runs."""

    def once() -> float:
        (work / "copy").unlink(missing_ok=True)
        start, digest = time.perf_counter(), hashlib.sha256()
        with (work / "copy").open("wb") as copy:
            for path in files(source):
                with path.open("rb") as file:
                    while chunk := file.read(1 << 18):
                        digest.update(chunk)
                        copy.write(chunk)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(5))


def model(name: str, work: Path) -> Path:
    print(f"measuring {name}", file=sys.stderr)
    if Path(name).exists():
        return Path(name).resolve()
    run(sys.executable, HERE / "models.py", name.removesuffix(".onnx"), work / name, folder=work)
    return work / name


def side_by_side(name: str, work: Path) -> list[str]:
    source = model(name, work)
    checked, ours, theirs = kiln(source, work), kiln(source, work, "--no-verify"), peer(source, work)
    timing = [sys.executable, str(HERE / "latency.py"), "kiln/cpu.tflite", "m_float32.tflite"]
    our_ms, their_ms = map(float, subprocess.check_output(timing, cwd=work, stderr=subprocess.DEVNULL).split())
    return [
        source.name,
        mebibytes(source),
        f"{ours.seconds:.3f} ({checked.seconds:.2f})",
        f"{theirs.seconds:.1f}",
        f"{theirs.seconds / ours.seconds:.0f}× ({theirs.seconds / checked.seconds:.0f}×)",
        f"{ours.seconds / copy_and_hash(source, work):.1f}×",
        f"{ours.peak_mib:.0f} / {theirs.peak_mib:.0f}",
        f"{our_ms:.2f} / {their_ms:.2f}",
    ]


def growth(work: Path) -> list[list[str]]:
    sources = {label: model(f"{name}.onnx", work) for label, name in GROWTH.items()}
    costs = [kiln(source, work, "--no-verify") for source in sources.values()]
    return [
        [
            label,
            mebibytes(source),
            f"{cost.seconds:.3f}",
            f"{cost.seconds / costs[0].seconds:.1f}×",
            f"{cost.peak_mib:.0f}",
        ]
        for (label, source), cost in zip(sources.items(), costs, strict=True)
    ]


def print_table(header: str, rows: list[list[str]]) -> None:
    names = header.split(" | ")
    for cells in (names, ["---", *["---:"] * (len(names) - 1)], *rows):
        print("|", " | ".join(cells), "|")
    print()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            "Model | MiB | kiln, s (checked) | Peer, s | Faster by (checked) | Against copy and hash"
            " | Peak MiB, kiln / peer | Artifact ms, kiln / peer",
            [side_by_side(name, Path(folder)) for name in sys.argv[1:] or STANDARD],
        )
        if not sys.argv[1:]:
            print_table("Dense chain | MiB | kiln, s | Growth | Peak MiB", growth(Path(folder)))


if __name__ == "__main__":
    main()
