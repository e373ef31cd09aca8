"""Compiles TensorFlow models, and compares the artifacts in LiteRT with TensorFlow."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

Feed = dict[str, Any]
RNG = np.random.default_rng(0)


def floats(*shape: int) -> Any:
    return np.asarray(RNG.normal(size=shape), "float32")


def ints(low: int, high: int, *shape: int) -> Any:
    return np.asarray(RNG.integers(low, high, shape), "int32")


def runner(artifact: Any, signature: str = "serving_default") -> Any:
    """Keeps one interpreter, and so the artifact's variables, from call to call."""
    return Interpreter(str(artifact.path)).get_signature_runner(signature)


def assert_same(actual: Feed, expected: Feed, tolerance: float = 1e-4) -> None:
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        want, got = np.asarray(value), actual[name]
        assert (got.shape, got.dtype) == (want.shape, want.dtype), name
        if want.dtype.kind == "f":
            scale = np.abs(want[np.isfinite(want)]).max(initial=1)
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)


def save_graph(folder: Path, make: Callable[..., Any], feed: Feed, batch: bool = False) -> tuple[Any, list[str]]:
    """Writes `model.pb`, whose outputs are what `make` returns. Gives the graph and the outputs' names."""
    with tf.Graph().as_default() as graph:
        inputs = [
            tf.compat.v1.placeholder(x.dtype, (None, *x.shape[1:]) if batch else x.shape, name)
            for name, x in feed.items()
        ]
        names = [tf.identity(y, f"y{i}").op.name for i, y in enumerate(tf.nest.flatten(make(*inputs)))]
    (folder / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return graph, names


def resizable(feed: Feed) -> list[str]:
    return [f"--input={name}={'x'.join(['?', *map(str, x.shape[1:])])}" for name, x in feed.items()]


def graph_matches(
    kiln: Any, folder: Path, make: Callable[..., Any], *calls: tuple[Any, ...], batch: bool = False
) -> None:
    """Each call is a tuple of arguments for `make`."""
    feeds = [{f"x{i}": np.asarray(x) for i, x in enumerate(call)} for call in calls]
    graph, names = save_graph(folder, make, feeds[0], batch)
    flags = [f"--output-tensor={name}" for name in names] + (resizable(feeds[0]) if batch else [])
    run = runner(kiln.compile(folder / "model.pb", *flags))
    # Grappler's rewrites would only add a second source of differences.
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.compat.v1.Session(graph=graph, config=config) as session:
        for feed in feeds:
            expected = session.run({name: f"{name}:0" for name in names}, {f"{k}:0": x for k, x in feed.items()})
            assert_same(run(**{name: feed[name] for name in run.get_input_details()}), expected)
