"""Configs and small models for the tests of ensembles and sequences."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tests.e2e.serving_models import scale
from tests.support.engine import text_model

Step = tuple[Any, ...]


def tensor(name: str, dims: Sequence[int] = (-1, 3), kind: str = "FP32", more: str = "") -> str:
    return f'{{ name: "{name}" data_type: TYPE_{kind} dims: {list(dims)} {more} }}'


def ensemble(
    *steps: Step,
    inputs: Sequence[str] = (tensor("IN"),),
    outputs: Sequence[str] = (tensor("OUT"),),
    more: str = "",
    scheduling: str = "",
) -> str:
    """A step is a model's name, its input_map and output_map, and perhaps its version."""

    def entries(field: str, pairs: Mapping[str, str]) -> str:
        return " ".join(f'{field} {{ key: "{k}" value: "{v}" }}' for k, v in pairs.items())

    listed = ",\n".join(
        f'{{ model_name: "{name}" model_version: {version[0] if version else -1} '
        f"{entries('input_map', reads)} {entries('output_map', writes)} }}"
        for name, reads, writes, *version in steps
    )
    return (
        f'platform: "ensemble" {more}\ninput [ {", ".join(inputs)} ]\n'
        f"output [ {', '.join(outputs)} ]\n"
        f"ensemble_scheduling {{ {scheduling} step [\n{listed} ] }}\n"
    )


def chain(*models: str, **options: Any) -> str:
    """Models with one input x and one output y, each feeding the next."""
    names = ["IN", *(f"t{i}" for i in range(1, len(models))), "OUT"]
    steps = [(model, {"x": names[i]}, {"y": names[i + 1]}) for i, model in enumerate(models)]
    return ensemble(*steps, **options)


def nested(*models: str) -> str:
    """A chain that can itself be a link of one."""
    return chain(*models).replace('"IN"', '"x"').replace('"OUT"', '"y"')


def adder() -> onnx.ModelProto:
    return text_model("g (float[N,3] a, float[N,3] b) => (float[N,3] sum) { sum = Add(a, b) }")


# OUT = 2 IN + 3 IN, with the last step listed first.
DIAMOND = ensemble(
    ("add", {"a": "twice", "b": "thrice"}, {"sum": "OUT"}),
    ("double", {"x": "IN"}, {"y": "twice"}),
    ("triple", {"x": "IN"}, {"y": "thrice"}),
    inputs=[tensor("IN", [3])],
    outputs=[tensor("OUT", [3], more='label_filename: "labels.txt"'), tensor("twice", [3])],
    more="max_batch_size: 8",
)


def diamond_repository() -> dict[str, Any]:
    return {
        "a-diamond/config.pbtxt": DIAMOND,
        "a-diamond/labels.txt": "red\ngreen\nblue\n",
        "add/1/model.onnx": adder(),
        "double/1/model.onnx": scale(2),
        "double/config.pbtxt": "max_batch_size: 8",
        "triple/1/model.onnx": scale(3),
    }


def accumulator(decay: float = 0.5) -> onnx.ModelProto:
    """y = decay * state + x, which is also the next state."""
    return text_model(f"""
        g (float[N,3] x, float[N,3] state) => (float[N,3] y, float[N,3] next) {{
          decay = Constant <value = float {{{decay}}}> ()
          kept = Mul(state, decay)
          y = Add(kept, x)
          next = Identity(y)
        }}""")


def stateful(idle_seconds: float = 600, initial: str = "", more: str = "", size: int = 3) -> str:
    return f"""
        max_batch_size: 16
        sequence_batching {{
          max_sequence_idle_microseconds: {int(idle_seconds * 1e6)} {more}
          state [ {{ input_name: "state" output_name: "next" data_type: TYPE_FP32 dims: [ {size} ]
                     {initial} }} ]
        }}"""
