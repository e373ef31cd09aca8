"""latency.py ARTIFACT...: prints each one's median time in LiteRT on one thread, in milliseconds."""

import statistics
import sys
import time

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def load(path: str) -> Interpreter:
    model = Interpreter(path, num_threads=1)
    model.allocate_tensors()
    for tensor in model.get_input_details():
        model.set_tensor(tensor["index"], np.random.default_rng(0).random(tensor["shape"]).astype(tensor["dtype"]))
    return model


def milliseconds(model: Interpreter) -> float:
    model.invoke()  # fills the caches that the other artifact emptied
    start = time.thread_time()
    model.invoke()
    return 1e3 * (time.thread_time() - start)


if __name__ == "__main__":
    models = [load(path) for path in sys.argv[1:]]
    # They take turns, so that a change in the machine's pace touches all alike.
    rounds = [[milliseconds(model) for model in models] for _ in range(31)]
    print(*map(statistics.median, zip(*rounds, strict=True)))
