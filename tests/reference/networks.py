"""Small ONNX networks for the tests of devices."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

RESIDUAL = """
    residual (float[1,3,24,24] x) => (float[1,10] y) {
        [stem] a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, stem, bias)
        b = Relu(a)
        [depthwise] c = Conv<pads = [1, 1, 1, 1], group = 16>(b, depthwise, bias)
        [pointwise] d = Conv(c, pointwise, bias)
        [skip] e = Add(b, d)
        [pool] f = GlobalAveragePool(e)
        g = Flatten(f)
        [head] h = MatMul(g, head)
        [scores] y = Softmax(h)
    }"""
WEIGHTS = {"stem": (16, 3, 3, 3), "depthwise": (16, 1, 3, 3), "pointwise": (16, 16, 1, 1), "bias": 16, "head": (16, 10)}


def save(folder: Path, text: str, weights: dict[str, int | tuple[int, ...]] | None = None) -> Path:
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {text}')
    rng = np.random.default_rng(0)
    for name, shape in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.3, shape).astype("float32"), name))
    onnx.save(model, path := folder / f"{model.graph.name}.onnx")
    return path


def residual(folder: Path) -> Path:
    return save(folder, RESIDUAL, dict(WEIGHTS))


def int8(folder: Path, shape: tuple[int, ...] = (1, 3, 24, 24)) -> list[str | Path]:
    """The flags that quantize a network whose input is `x`."""
    np.savez(folder / "samples.npz", x=np.random.default_rng(1).normal(size=(8, *shape)).astype("float32"))
    return ["--quantization", "int8", "--calibration", folder / "samples.npz"]
