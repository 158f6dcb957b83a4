"""Builds graphs node by node, with the blocks that PyTorch's exporter writes for transformers."""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT32, INT64, BOOL = (
    TensorProto.FLOAT,
    TensorProto.INT32,
    TensorProto.INT64,
    TensorProto.BOOL,
)
WIDTH, HEADS, HEAD_SIZE = 64, 4, 16
LOWEST = float(np.finfo(np.float32).min)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False), encoding="utf-8")


def _array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


class Builder:
    """`g.Add(x, 1.0)` adds a node and returns its output's name.

    Strings name values, and other operands become Constant nodes. A weight depends only on the seed
    and its name, so several graphs can compute the same model.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.weights: dict[str, np.ndarray] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        def add(*operands: Any, outputs: int | list[str] = 1, **attributes: Any) -> Any:
            inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
            name = f"/{op_type}_{len(self.nodes)}"
            if isinstance(outputs, int):
                outputs = [f"{name}_output_{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
            return outputs[0] if len(outputs) == 1 else outputs

        return add

    def constant(self, value: Any) -> str:
        return self.Constant(value=numpy_helper.from_array(_array(value)))

    def input(self, name: str, dtype: int, *shape: int | str) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, value: str, name: str, *shape: int | str) -> str:
        """Renames `value` and makes it an output."""
        for node in self.nodes:
            for names in node.input, node.output:
                names[:] = [name if each == value else each for each in names]
        self.outputs.append(helper.make_tensor_value_info(name, FLOAT, shape))
        return name

    def draw(self, name: str, *shape: int) -> np.ndarray:
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())]).normal(size=shape)

    def store(self, name: str, value: Any) -> str:
        self.weights[name] = np.ascontiguousarray(_array(value))
        return name

    def weight(self, name: str, *shape: int, scale: float = 1.0) -> str:
        return self.store(name, scale * self.draw(name, *shape))

    def matrix(self, name: str, rows: int, columns: int, scale: float = 1.0) -> np.ndarray:
        return self.draw(name, rows, columns) * (scale / np.sqrt(rows))

    def gain(self, name: str) -> str:
        """Random signs keep a tied head from favouring the token that it has just read."""
        noise = self.draw(name, WIDTH)
        return self.store(f"{name}.weight", np.sign(noise) + 0.1 * noise)

    def embedding(self, strengths: np.ndarray) -> np.ndarray:
        """A token's strength scales its logit, and so decides how often it wins."""
        rows = self.draw("embedding", len(strengths), WIDTH)
        return rows * (4 * strengths / np.linalg.norm(rows, axis=1))[:, None]

    def size(self, x: str, axis: int) -> str:
        return self.Gather(self.Shape(x), axis, axis=0)

    def sizes(self, *sizes: int | str) -> str:
        parts = [self.Unsqueeze(size, [0]) if isinstance(size, str) else [size] for size in sizes]
        return self.Concat(*parts, axis=0)

    def linear(
        self,
        x: str,
        name: str,
        rows: int = WIDTH,
        columns: int = WIDTH,
        scale: float = 1.0,
        bias: bool = False,
    ) -> str:
        y = self.MatMul(x, self.store(f"{name}.weight", self.matrix(name, rows, columns, scale)))
        return self.Add(self.weight(f"{name}.bias", columns, scale=0.05), y) if bias else y

    def layer_norm(self, x: str, name: str) -> str:
        shift = self.weight(f"{name}.bias", WIDTH, scale=0.05)
        return self.LayerNormalization(x, self.gain(name), shift, axis=-1, epsilon=1e-5)

    def rms_norm(self, x: str, name: str) -> str:
        x = self.Cast(x, to=FLOAT)
        root = self.Sqrt(self.Add(self.ReduceMean(self.Pow(x, 2.0), [-1], keepdims=1), 1e-5))
        return self.Mul(self.gain(name), self.Mul(x, self.Div(1.0, root)))

    def gelu(self, x: str) -> str:
        return self.Mul(self.Mul(x, self.Add(self.Erf(self.Div(x, np.sqrt(2))), 1.0)), 0.5)

    def tanh_gelu(self, x: str) -> str:
        cubic = self.Add(x, self.Mul(self.Pow(x, 3.0), 0.044715))
        tanh = self.Tanh(self.Mul(cubic, np.sqrt(2 / np.pi)))
        return self.Mul(self.Mul(x, 0.5), self.Add(tanh, 1.0))

    def split_heads(self, x: str) -> str:
        shape = self.sizes(self.size(x, 0), self.size(x, 1), -1, HEAD_SIZE)
        return self.Transpose(self.Reshape(x, shape), perm=[0, 2, 1, 3])

    def join_heads(self, x: str) -> str:
        shape = self.sizes(self.size(x, 0), self.size(x, 2), -1)
        return self.Reshape(self.Transpose(x, perm=[0, 2, 1, 3]), shape)

    def attention(self, q: str, k: str, v: str, mask: str = "", guard_nan: bool = False) -> str:
        """scaled_dot_product_attention, which scales both the queries and the keys."""
        head_size = self.Cast(self.Slice(self.Shape(q), [-1], [2**63 - 1]), to=FLOAT)
        root = self.Sqrt(self.Div([1.0], self.Sqrt(head_size)))
        turned = self.Transpose(k, perm=[0, 1, 3, 2])
        scores = self.MatMul(self.Mul(q, root), self.Mul(turned, root))
        shares = self.Softmax(self.Add(scores, mask) if mask else scores, axis=-1)
        if guard_nan:
            shares = self.Where(self.IsNaN(shares), [0.0], shares)
        return self.join_heads(self.MatMul(shares, v))

    def graph(self, name: str = "main_graph") -> onnx.GraphProto:
        weights = [numpy_helper.from_array(value, key) for key, value in self.weights.items()]
        return helper.make_graph(self.nodes, name, self.inputs, self.outputs, weights)

    def save(self, path: Path, opset: int = 18, **options: Any) -> None:
        imports = [helper.make_opsetid("", opset)]
        if any(node.domain for node in self.nodes):
            imports.append(helper.make_opsetid("com.microsoft", 1))
        path.parent.mkdir(parents=True, exist_ok=True)
        model = helper.make_model(self.graph(), opset_imports=imports, ir_version=10)
        onnx.save(model, path, **options)
