"""Trains digits.onnx, the model that `onnxd serve --demo` serves, and saves seven.npy.

Run it with the Python of `scripts/install-deps.sh models`.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0): 1,797 images of 8 by 8 pixels, each
from 0 (paper) to 16 (ink). A fifth is held out, and seven.npy is one of those.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
FULL_INK = 16
GRAPH = """
    <ir_version: 8, opset_import: ["" : 17]>
    digits (float[batch, 8, 8] image) => (string[batch] label, float[batch, 10] probabilities) {
        pixels = Flatten(image)
        mixed = Gemm(pixels, hidden_weight, hidden_bias)
        hidden = Relu(mixed)
        logits = Gemm(hidden, output_weight, output_bias)
        probabilities = Softmax(logits)
        winner = ArgMax<axis = 1, keepdims = 0>(logits)
        label = Gather(names, winner)
    }
"""


def to_onnx(network: MLPClassifier) -> onnx.ModelProto:
    constants = {
        "hidden_weight": network.coefs_[0] / FULL_INK,
        "hidden_bias": network.intercepts_[0],
        "output_weight": network.coefs_[1],
        "output_bias": network.intercepts_[1],
        "names": np.array(NAMES, object),
    }
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    model.doc_string = "Names a handwritten digit. Trained on data by E. Alpaydin and C. Kaynak."
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    data = load_digits()
    train_images, test_images, train_digits, test_digits = train_test_split(
        data.images.astype(np.float32), data.target, test_size=0.2, random_state=0
    )
    network = MLPClassifier((64,), alpha=0.01, max_iter=1000, random_state=0)
    network.fit(train_images.reshape(-1, 64) / FULL_INK, train_digits)
    onnx.save(to_onnx(network), HERE / "digits.onnx")
    np.save(HERE / "seven.npy", test_images[test_digits == 7][:1])

    session = onnxruntime.InferenceSession(HERE / "digits.onnx")
    (labels,) = session.run(["label"], {"image": test_images})
    print(f"Held-out accuracy: {np.mean(labels == np.array(NAMES)[test_digits]):.1%}")


if __name__ == "__main__":
    main()
