import json
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/digits"


def test_the_example_reads_held_out_digits_in_float_and_in_int8(kiln, tmp_path):
    done = kiln("compile", "-f", EXAMPLE / "model.yaml", "-o", tmp_path, "--json")
    assert done.returncode == 0, done.stderr
    assert [device["verification"] for device in json.loads(done.stdout)["devices"]] == ["Reference"] * 3

    command = [sys.executable, EXAMPLE / "accuracy.py", "cpu.tflite", "cortex-m7.tflite"]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    in_float, in_int8 = (int(line.split()[1]) for line in lines)
    assert in_float >= 430 and in_int8 >= in_float - 2
