"""The cost of InferenceSession.run on models that do next to nothing, beside ONNX Runtime's."""

import sys
import time
import timeit
from functools import partial
from typing import Any

import numpy as np
import onnxruntime

from tests.support import engine

MOST_MICROSECONDS = 5
CALLS = 20_000
X = np.ones((1, 4), np.float32)
CASES = {
    "One input": ("g (float[N,4] x) => (float[N,4] y) { y = Neg(x) }", {"x": X}),
    "Three inputs, two outputs": (
        """g (float[N,4] a, float[N,4] b, float[N,4] c) => (float[N,4] y, float[N,4] z) {
             y = Add(a, b)  z = Neg(c) }""",
        {"a": X, "b": X, "c": X},
    ),
    "Strings": (
        "g (string[N] x) => (string[N] y) { y = Identity(x) }",
        {"x": np.array(["a", "b"], object)},
    ),
    "64 MB that are not read": (
        "g (float[N] x) => (int64[1] y) { y = Shape(x) }",
        {"x": np.zeros(1 << 24, np.float32)},
    ),
}


def microseconds(runtime: Any, graph: str, inputs: dict[str, np.ndarray]) -> float:
    session = runtime.InferenceSession(engine.text_model(graph).SerializeToString())
    call = partial(session.run, None, inputs)
    return min(timeit.repeat(call, timer=time.thread_time, number=CALLS)) / CALLS * 1e6


def main() -> int:
    print("| Call | onnxd, µs | ONNX Runtime, µs |\n|---|--:|--:|")
    slowest = 0.0
    for name, case in CASES.items():
        ours, theirs = (microseconds(runtime, *case) for runtime in (engine.package(), onnxruntime))
        print(f"| {name} | {ours:.1f} | {theirs:.1f} |")
        slowest = max(slowest, ours)
    return int(slowest >= MOST_MICROSECONDS)


if __name__ == "__main__":
    sys.exit(main())
