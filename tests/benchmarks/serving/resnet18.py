"""ResNet-18 with random weights, and its batch normalizations already folded."""

import numpy as np
import onnx

from tests.support import engine


def resnet18() -> onnx.ModelProto:
    random = np.random.default_rng(0)
    weights = {"classes": random.standard_normal((512, 1000), np.float32)}
    nodes: list[str] = []

    def add(op: str, *inputs: str) -> str:
        nodes.append(f"v{len(nodes)} = {op} ({', '.join(inputs)})")
        return f"v{len(nodes) - 1}"

    def conv(x: str, inputs: int, outputs: int, size: int, stride: int) -> str:
        name = f"w{len(weights)}"
        scale = np.float32((inputs * size * size) ** -0.5)
        weights[name] = scale * random.standard_normal((outputs, inputs, size, size), np.float32)
        return add(f"Conv <strides = {[stride] * 2}, pads = {[size // 2] * 4}>", x, name)

    x = add("Relu", conv("x", 3, 64, 7, 2))
    x = add("MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>", x)
    inputs = 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // inputs
        branch = conv(add("Relu", conv(x, inputs, outputs, 3, stride)), outputs, outputs, 3, 1)
        shortcut = x if stride == 1 else conv(x, inputs, outputs, 1, stride)
        x, inputs = add("Relu", add("Add", branch, shortcut)), outputs
    pooled = add("Flatten", add("GlobalAveragePool", x))
    body = " ".join([*nodes, f"y = MatMul ({pooled}, classes)"])
    graph = f"g (float[N,3,224,224] x) => (float[N,1000] y) {{ {body} }}"
    return engine.text_model(graph, initializers=weights)
