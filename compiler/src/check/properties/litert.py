"""Runs each FOLDER/<case>/model.tflite in LiteRT, on the inputs in its calls.json.

Usage: litert.py FOLDER default|reference. A case gets results.json, or error.txt.
"""

import json
import os
import pathlib
import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def run(case: pathlib.Path, kernels: OpResolverType) -> None:
    model = Interpreter(str(case / "model.tflite"), experimental_op_resolver_type=kernels)
    signature = model.get_signature_runner()
    inputs = signature.get_input_details()
    results = []
    for call in json.loads((case / "calls.json").read_text()):
        feed = {
            name: np.frombuffer(bytes.fromhex(data), inputs[name]["dtype"]).reshape(shape)
            for name, (shape, data) in call.items()
        }
        results.append({name: (y.shape, y.tobytes().hex()) for name, y in signature(**feed).items()})
    (case / "results.json").write_text(json.dumps(results))


def main() -> None:
    kernels = {"default": OpResolverType.AUTO, "reference": OpResolverType.BUILTIN_REF}[sys.argv[2]]
    for case in pathlib.Path(sys.argv[1]).iterdir():
        # A kernel that dislikes its operands may abort, so each case has a process, and its own standard error.
        if os.fork() == 0:
            os.dup2(os.open(case / "error.txt", os.O_WRONLY | os.O_CREAT), 2)
            try:
                run(case, kernels)
            except (RuntimeError, ValueError) as error:
                print(error, file=sys.stderr, flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main()
