"""Artifacts for `android-gpu` on LiteRT's GPU accelerator, over a Vulkan driver that needs no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_cases import expected, noise, save

HERE = Path(__file__).parent
WHOLE = "ten = Constant<value_float=10.0>()  big = Mul(x, ten)  i = Cast<to=6>(big)"
SIDES = "sides = Constant<value_ints=[0, 0, 1, 1, 0, 0, 1, 1]>()"
BELOW_ZERO = "size = Abs(x)  low = Neg(size)"

# The fault that each case meets, its nodes, and the shapes of its input and weights.
FAULTS = [
    ("batchedConstant", "y = Add(x, w)", (2, 5, 6), {"w": (2, 1, 6)}),
    ("batchedConstant", "y = Sub(w, x)", (6,), {"w": (6,)}),
    ("batchedConstant", "y = Mul(x, w)", (1, 2, 1, 6), {"w": (3, 1, 5, 1)}),
    ("vectorSoftmax", "y = Softmax(x)", (6,), {}),
    ("argMaxOfChannels", f"{BELOW_ZERO}  i = ArgMax<axis=1>(low)  y = Cast<to=1>(i)", (5, 6), {}),
    (
        "integerVector",
        f"{WHOLE}  v = Constant<value=int32[3] {{1, 2, 3}}>()  j = Max(i, v)  y = Cast<to=1>(j)",
        (4, 3),
        {},
    ),
    ("integerPad", f"{WHOLE}  {SIDES}  j = Pad(i, sides)  y = Cast<to=1>(j)", (1, 2, 3, 4), {}),
    ("padOutsideImage", "p = Constant<value_ints=[0, 1, 0, 0, 1, 0]>()  y = Pad(x, p)", (2, 5, 6), {}),
    (
        "padBeforeWindow",
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)",
        (1, 4, 6, 6),
        {},
    ),
    (
        "padBeforeWindow",
        f"{SIDES}  two = Constant<value_float=2.0>()  p = Pad(x, sides, two)  y = Conv(p, w)",
        (1, 4, 6, 6),
        {"w": (4, 4, 3, 3)},
    ),
    ("repeatedFactor", "y = MatMul(x, x)", (1, 2, 4, 4), {}),
    ("steepLeakyRelu", "y = LeakyRelu<alpha=1.5>(x)", (1, 8), {}),
    ("negativeBase", f"{BELOW_ZERO}  n = Constant<value_float=-3.0>()  y = Pow(low, n)", (1, 8), {}),
    ("cumSum", "a = Constant<value_int=1>()  y = CumSum<reverse=1, exclusive=1>(x, a)", (2, 7), {}),
    ("topK", "k = Constant<value_ints=[3]>()  y, places = TopK(x, k)", (2, 10), {}),
]
EMPTY_ROWS = """
    zero = Constant<value_float=0.0>()  one = Constant<value_float=1.0>()  minus = Neg(one)  never = Div(minus, zero)
    t = Transpose<perm=[0,1,3,2]>(x)  scores = MatMul(x, t)
    last = Constant<value_ints=[3]>()  sums = ReduceSum(x, last)  open = Greater(sums, zero)
    mask = Where(open, zero, never)  logits = Add(scores, mask)
    weights = Softmax(logits)  lost = IsNaN(weights)  y = Where(lost, zero, weights)"""
REWRITES = [
    (EMPTY_ROWS, (1, 2, 6, 4), {}),
    ("y = MatMul(w, x)", (3, 2, 5, 6), {"w": (2, 7, 5)}),
    ("y = PRelu(x, w)", (2, 5, 6), {"w": (2, 1, 1)}),
    (f"{WHOLE}  a = Constant<value_int=1>()  j = CumSum(i, a)  y = Cast<to=1>(j)", (1, 9), {}),
    (
        "zero = Constant<value_float=0.0>()  up = Greater(x, zero)  y = Where(up, w, zero)",
        (1, 1, 5, 6),
        {"w": (1, 3, 5, 6)},
    ),
]


@pytest.fixture(scope="module")
def vulkan():
    prefix = Path(subprocess.check_output([HERE / "../../scripts/tools", "vulkan"], text=True).strip()).parent
    (driver,) = prefix.glob("share/vulkan/icd.d/lvp_icd*.json")
    return {**os.environ, "LD_LIBRARY_PATH": str(prefix / "lib"), "VK_ICD_FILENAMES": str(driver)}


@pytest.fixture
def is_right(kiln, rng, tmp_path, vulkan):
    """Whether the accelerator gives onnxruntime's result. Where the report says that it runs every op, it must."""

    def check(nodes, shape, weights, device="android-gpu"):
        feed = noise(rng, {"x": shape})
        path = save(tmp_path, feed, nodes, noise(rng, weights))
        artifact = kiln.compile(path, "--device", device)
        is_whole = all(op["processor"] == "gpu" for op in artifact.report["ops"])
        assert is_whole or "TopK" in nodes, artifact.report["ops"]
        np.savez(tmp_path / "x.npz", **feed)
        command = [sys.executable, HERE / "on_gpu.py", artifact.path, "x.npz", "y.npy", "gpu" if is_whole else "both"]
        done = subprocess.run(command, cwd=tmp_path, env=vulkan, capture_output=True, check=False)
        if done.returncode:
            print(done.stderr.decode(errors="replace"))
            return False
        return np.allclose(np.load(tmp_path / "y.npy"), expected(path, feed)["y"], rtol=1e-4, atol=1e-5)

    return check


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case[0])
def test_each_fault_is_real_and_is_avoided(kiln, tmp_path, is_right, case):
    fault, *model = case
    (unwary := tmp_path / "unwary.yaml").write_text(
        re.sub(rf"\b{fault},|, {fault}\b(?=\])", "", kiln("profile", "android-gpu").stdout)
    )
    assert not is_right(*model, device=unwary)
    assert is_right(*model)


@pytest.mark.parametrize("case", REWRITES, ids=range(len(REWRITES)))
def test_what_the_accelerator_declines_is_rewritten_for_it(is_right, case):
    assert is_right(*case)


def test_a_fault_that_no_spelling_avoids_is_named(kiln, rng, tmp_path):
    path = save(tmp_path, noise(rng, {"x": (1, 8)}), "n = Round(x)  y = Pow(x, n)")
    (note,) = kiln.compile(path, "--device", "android-gpu").report["notes"]
    assert "gpu is known to miscompute a power of a negative number" in note
