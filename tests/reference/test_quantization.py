"""Lossy artifacts in LiteRT, against ONNX Runtime's float results."""

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter

IMAGE = (1, 8, 6, 6)
WEIGHTS = {
    "k": (32, 8, 3, 3),
    "grouped": (64, 4, 3, 3),
    "depthwise": (8, 1, 3, 3),
    "up": (8, 32, 2, 2),
    "bias": (32,),
    "slope": (8, 1, 1),
    "dense": (288, 16),
    "row": (6,),
}

GRAPHS = {
    "conv": "c = Conv<pads=[1,1,1,1]>(x, k, bias)  y = Relu(c)",
    "grouped_conv": "y = Conv<group=2>(x, grouped)",
    "depthwise_conv": "y = Conv<group=8, strides=[2,2]>(x, depthwise)",
    "transpose_conv": "y = ConvTranspose<strides=[2,2]>(x, up, bias)",
    "fully_connected": "f = Flatten(x)  y = MatMul(f, dense)",
    "matmul": "y = MatMul(x, x)",
    "add": "y = Add(x, row)",
    "mul": "y = Mul(x, x)",
    "prelu": "y = PRelu(x, slope)",
    "leaky_relu": "y = LeakyRelu<alpha=0.2>(x)",
    "hard_swish": "y = HardSwish(x)",
    "tanh": "y = Tanh(x)",
    "sigmoid": "y = Sigmoid(x)",
    "exp": "y = Exp(x)",
    "softmax": "y = Softmax(x)",
    "max_pool": "y = MaxPool<kernel_shape=[2,2]>(x)",
    "average_pool": "y = AveragePool<kernel_shape=[2,2]>(x)",
    "mean": "y = ReduceMean<axes=[2,3]>(x)",
    "table": "y = Sin(x)",
    "division": "e = Exp(x)  y = Div(x, e)",
    "layer_norm": "y = LayerNormalization(x, row, row)",
    "comparison": "c = Greater(x, row)  t = Tanh(x)  y = Where(c, x, t)",
    "cast": "c = Greater(x, row)  i = Cast<to=6>(c)  n = Add(i, i)  f = Cast<to=1>(n)  y = Add(x, f)",
    "concat": "t = Sigmoid(x)  y = Concat<axis=1>(x, t)",
}


class Model:
    def __init__(self, body, folder, rng):
        model = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["": 17]> g (float{list(IMAGE)} x) => (y) {{ {body} }}'
        )
        for name, shape in WEIGHTS.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(size=shape).astype("float32"), name))
        self.path, self.calibration = folder / "model.onnx", folder / "samples.npz"
        onnx.save(onnx.shape_inference.infer_shapes(model), self.path)
        samples = rng.uniform(-2, 2, (48, *IMAGE)).astype("float32")
        np.savez(self.calibration, x=samples[:32])
        self.unseen = samples[32:]

    def compile(self, kiln, mode, *flags):
        return kiln.compile(self.path, "--quantization", mode, "--calibration", self.calibration, *flags)

    def snr(self, artifact):
        session, run = onnxruntime.InferenceSession(self.path), Interpreter(str(artifact.path)).get_signature_runner()
        given, taken = run.get_input_details()["x"], run.get_output_details()["y"]
        scale, zero = taken["quantization"]
        exact = np.stack([session.run(None, {"x": x})[0] for x in self.unseen])
        lossy = np.stack([run(x=stored(x, given))["y"] for x in self.unseen]).astype("float64")
        return 10 * np.log10((exact**2).sum() / (((lossy - zero) * (scale or 1) - exact) ** 2).sum())


def stored(x, details):
    (scale, zero), dtype = details["quantization"], details["dtype"]
    return np.clip(np.round(x / scale + zero), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype) if scale else x


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
@pytest.mark.parametrize("name", GRAPHS)
def test_an_op_runs_in_integers_as_well_as_the_report_says(kiln, tmp_path, rng, name, mode):
    model = Model(GRAPHS[name], tmp_path, rng)
    artifact = model.compile(kiln, mode)
    assert all(np.dtype(tensor["dtype"]).kind != "f" for tensor in Interpreter(str(artifact.path)).get_tensor_details())
    # LiteRT's int16 functions interpolate in tables, which the interpreter doesn't model.
    assert model.snr(artifact) > max(18, min(artifact.report["accuracy"]["snrDb"], 60) - 4)


@pytest.mark.parametrize(("mode", "least"), [("fp16", 65), ("dynamic", 38), ("int4", 15)])
@pytest.mark.parametrize("name", ["conv", "grouped_conv", "transpose_conv", "fully_connected"])
def test_smaller_weights_run_with_float_activations(kiln, tmp_path, rng, name, mode, least):
    model = Model(GRAPHS[name], tmp_path, rng)
    artifact = model.compile(kiln, mode)
    assert model.snr(artifact) > least
    assert artifact.path.stat().st_size < 0.75 * kiln.compile(model.path).path.stat().st_size
