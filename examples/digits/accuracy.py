"""accuracy.py ARTIFACT...: runs each in LiteRT on the digits that training never saw.

Needs ai-edge-litert, and what train.py needs.
"""

import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from train import split


def classify(artifact: str, images: np.ndarray) -> np.ndarray:
    run = Interpreter(artifact).get_signature_runner("serving_default")
    scale, zero_point = run.get_input_details()["image"]["quantization"]
    if scale:  # an int8 artifact takes int8
        images = np.clip(np.round(images / scale) + zero_point, -128, 127).astype("int8")
    return np.array([run(image=image)["probabilities"].argmax() for image in images])


if __name__ == "__main__":
    _, pixels, _, labels = split()
    for path in sys.argv[1:]:
        right = (classify(path, pixels.reshape(-1, 1, 1, 8, 8)) == labels).sum()
        print(f"{path}: {right} of {len(labels)} right")
