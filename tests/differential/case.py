"""A model with the inputs of its runs, in memory and on disk."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

# Initializers whose names start with this are weights. A tiny change to one is a change within
# rounding. That is not true of other float constants, such as exponents and Resize's scales.
WEIGHT_PREFIX = "w"

Feed = dict[str, np.ndarray]


def make_tensor(name: str, data: np.ndarray) -> onnx.TensorProto:
    """Several times faster than numpy_helper.from_array."""
    data_type = helper.np_dtype_to_tensor_dtype(data.dtype)
    return onnx.TensorProto(
        name=name, dims=data.shape, data_type=data_type, raw_data=data.tobytes()
    )


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    # They go to one loaded model, in this order.
    runs: list[Feed]
    threads: int = 1

    def copy_of_model(self) -> onnx.ModelProto:
        return onnx.ModelProto.FromString(self.model.SerializeToString())

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self.model, folder / "model.onnx")
        for index, feed in enumerate(self.runs):
            np.savez(folder / f"run_{index}.npz", allow_pickle=False, **feed)
        settings = {"runs": len(self.runs), "threads": self.threads}
        (folder / "case.json").write_text(json.dumps(settings) + "\n")

    @staticmethod
    def load(folder: Path) -> "Case":
        settings = json.loads((folder / "case.json").read_text())
        runs = [dict(np.load(folder / f"run_{index}.npz")) for index in range(settings["runs"])]
        return Case(onnx.load(folder / "model.onnx"), runs, settings["threads"])

    def describe(self) -> str:
        graph = self.model.graph
        lines = [f"input {helper.printable_value_info(info)}" for info in graph.input]
        for tensor in graph.initializer:
            lines.append(f"{tensor.name} = {_summary(onnx.numpy_helper.to_array(tensor))}")
        lines += [str(helper.printable_node(node)) for node in graph.node]
        lines.append("return " + ", ".join(info.name for info in graph.output))
        for index, feed in enumerate(self.runs):
            lines += [f"run {index}: {name} = {_summary(data)}" for name, data in feed.items()]
        return "\n".join(lines)


def _summary(data: np.ndarray) -> str:
    text = f"{data.dtype}{list(data.shape)}"
    if data.size <= 10:
        return f"{text} {data.ravel().tolist()}"
    special = np.unique(data[~np.isfinite(data)]).tolist()
    return f"{text} with {special}" if special else text
