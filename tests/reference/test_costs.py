"""Profiles that come from the real LiteRT library, and the sidecar that carries costs to an application."""

from pathlib import Path

import ai_edge_litert
import networks
import pytest
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import number_types, table

RUNTIME = Path(ai_edge_litert.__file__).with_name("libLiteRt.so")


def test_a_calibrated_profile_is_used_and_a_measurement_overrides_it(kiln, tmp_path):
    done = kiln("calibrate", "--runtime", RUNTIME, "--threads", 1, "-o", profile := tmp_path / "here.yaml")
    assert done.returncode == 0, done.stderr
    assert all(word in profile.read_text() for word in ("CONV_2D", "kernel: 1x1", "int8", "hybrid", "perMissedByte"))
    first = kiln.compile(networks.residual(tmp_path), "--device", profile)
    assert first.report["cost"]["basis"] == "Calibrated"

    done = kiln("measure", first.path, "--runtime", RUNTIME, "--device", profile)
    assert done.returncode == 0, done.stderr
    second = kiln.compile(networks.residual(tmp_path), "--device", profile).report
    assert second["artifact"] == first.report["artifact"]
    assert second["cost"]["basis"] == "Measured"
    total = float(profile.read_text().split("totalMicros:")[1].split()[0])
    assert second["cost"]["latencyMicros"] == pytest.approx(total, abs=1)


@pytest.mark.parametrize("library", ["libm.so.6", "missing.so", __file__])
def test_a_file_that_is_not_litert_is_refused(kiln, tmp_path, library):
    done = kiln("calibrate", "--runtime", library, "-o", tmp_path / "here.yaml")
    assert done.returncode == 1
    assert library in done.stderr


def items(parent, field):
    start = parent.Vector(parent.Offset(field))
    return [start + 4 * index for index in range(parent.VectorLen(parent.Offset(field)))]


def child(parent, position):
    return table.Table(parent.Bytes, parent.Indirect(position))


@pytest.mark.parametrize("flags", [[], ["--quantization", "fp16"]])
def test_the_sidecar_gives_each_operator_its_processor_and_costs(kiln, tmp_path, flags):
    flags = ["--device", "android-gpu", "--pin", "scores=cpu", "--emit", "rtmeta", *flags]
    artifact = kiln.compile(networks.residual(tmp_path), *flags)
    root = child(table.Table(artifact.path.with_suffix(".rtmeta").read_bytes(), 0), 0)
    hardwares = child(root, root.Pos + root.Offset(4))
    names = [hardwares.String(at).decode() for at in items(hardwares, 4)]
    assert names == ["CPU", "GPU"]

    (subgraph,) = (child(root, at) for at in items(root, 6))
    entries = [child(subgraph, at) for at in items(subgraph, 4)]
    operators = Interpreter(str(artifact.path))._get_ops_details()
    assert [entry.GetSlot(4, -1, number_types.Int32Flags) for entry in entries] == [op["index"] for op in operators]
    running = [entry for entry, op in zip(entries, operators, strict=True) if op["op_name"] != "DEQUANTIZE"]
    for entry, op in zip(running, artifact.report["ops"], strict=True):
        hardware = entry.GetSlot(6, 255, number_types.Uint8Flags)
        assert names[hardware] == op["processor"].upper() == ("CPU" if op["op"] == "SOFTMAX" else "GPU")
        costs = [entry.Get(number_types.Float32Flags, at) for at in items(entry, 8)]
        assert costs[hardware] == pytest.approx(op["latencyMicros"], abs=1e-3)
