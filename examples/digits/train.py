"""Trains a digit classifier, and writes digits.onnx, calibration.npz and check.npz beside this file.

Needs scikit-learn and onnx. The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits"
(E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0).
"""

from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent
GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
digits (float[N,1,8,8] image) => (float[N,10] probabilities) {
    [flatten] pixels = Flatten(image)
    [dense1] sums1 = Gemm(pixels, weights1, bias1)
    [relu1] hidden1 = Relu(sums1)
    [dense2] sums2 = Gemm(hidden1, weights2, bias2)
    [relu2] hidden2 = Relu(sums2)
    [dense3] logits = Gemm(hidden2, weights3, bias3)
    [softmax] probabilities = Softmax(logits)
}
"""


def split() -> list[np.ndarray]:
    """Training pixels, held-out pixels, and the labels of each. Pixels lie between 0 and 1."""
    pixels, labels = load_digits(return_X_y=True)
    return list(train_test_split((pixels / 16).astype("float32"), labels, test_size=450, random_state=0))


def main() -> None:
    train, held_out, train_labels, held_out_labels = split()
    network = MLPClassifier((64, 32), alpha=0.01, max_iter=500, random_state=0).fit(train, train_labels)

    model = onnx.parser.parse_model(GRAPH)
    for layer, arrays in enumerate(zip(network.coefs_, network.intercepts_, strict=True), 1):
        for name, array in zip(("weights", "bias"), arrays, strict=True):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, f"{name}{layer}"))
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, HERE / "digits.onnx")

    np.savez_compressed(HERE / "calibration.npz", image=train[:256].reshape(-1, 1, 8, 8))
    checked = held_out[:64]
    np.savez_compressed(
        HERE / "check.npz", image=checked.reshape(-1, 1, 8, 8), probabilities=network.predict_proba(checked)
    )
    print(f"scikit-learn: {(network.predict(held_out) == held_out_labels).sum()} of {len(held_out)} right")


if __name__ == "__main__":
    main()
