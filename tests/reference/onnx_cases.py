"""Builds ONNX models from text, and compares their artifacts with ONNX Runtime."""

import re

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def noise(rng, shapes, scale=1.0):
    return {name: (scale * rng.standard_normal(shape)).astype("float32") for name, shape in shapes.items()}


def save(folder, feed, nodes, weights=None, opset=20, functions="", batch=None):
    """The inputs are like `feed`, and the outputs are the tensors named `y`, `y1` and so on."""
    opsets = f'["": {opset}, "my": 1, "com.microsoft": 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}> g () => () {{ {nodes} }} {functions}")
    for name, x in feed.items():
        shape = (batch, *x.shape[1:]) if batch else x.shape
        model.graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape))
    outputs = [name for node in model.graph.node for name in node.output if re.fullmatch(r"y\d*", name)]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in (weights or {}).items())
    onnx.save(model, path := folder / "model.onnx")
    return path


def expected(path, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return {
        output.name: np.asarray(y) for output, y in zip(session.get_outputs(), session.run(None, feed), strict=True)
    }


def assert_matches(kiln, path, feeds, *flags, tolerance=1e-4):
    artifact = kiln.compile(path, *flags)
    for feed in feeds:
        artifact.assert_gives(feed, expected(path, feed), tolerance)
    return artifact
