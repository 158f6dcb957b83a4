"""An operator that would take seconds stops soon after its deadline.

The bound is on CPU time, which other processes do not lengthen.
"""

import time

import numpy as np
import pytest

from tests.support import engine

MANY = 2**23
DEADLINE = 0.02
# The promise is 250 ms. Sanitized builds are several times slower.
MOST_CPU_SECONDS = 0.25 if engine.BUILD.name == "build" else 10


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(0).random(shape, np.float32).astype(dtype, copy=False)


def letters(count):
    return np.random.default_rng(0).integers(97, 99, count, np.uint8).tobytes().decode()


def fed(op_type, *operands, **attributes):
    inputs = {f"x{i}": operand for i, operand in enumerate(operands)}
    # The model is built from an empty slice of each large input, and its sizes are then freed.
    stubs = {name: x[:0] if x is not None and np.size(x) > 99 else x for name, x in inputs.items()}
    model = engine.node_model(op_type, stubs, **{"opset": 20, **attributes})
    for declared in model.graph.input:
        if stubs[declared.name] is not inputs[declared.name]:
            declared.type.tensor_type.shape.dim[0].dim_param = "N"
    return model, {name: np.asarray(x) for name, x in inputs.items() if x is not None}


LONG = {
    "TopK of one line": lambda: fed("TopK", noise(MANY), [MANY], outputs=2),
    "TopK of many lines": lambda: fed("TopK", noise(1, 2**15, 2**8), [2**15], axis=1, outputs=2),
    "Unique": lambda: fed("Unique", noise(MANY // 2)),
    "STFT": lambda: fed("STFT", noise(1, 7000, 1), 1, None, 4099),
    "DFT of a prime length": lambda: fed("DFT", noise(1, 2, 1), 1_048_583, 1),
    "MatMul": lambda: fed("MatMul", noise(3000, 3000), noise(3000, 3000)),
    "Einsum": lambda: fed("Einsum", noise(3000, 3000), noise(3000, 3000), equation="ij,kj->ik"),
    "MatMulInteger": lambda: fed(
        "MatMulInteger", np.ones((5000, 5000), np.uint8), np.ones((5000, 5000), np.int8)
    ),
    "Conv": lambda: fed("Conv", noise(1, 256, 128, 128), noise(256, 256, 7, 7)),
    "Attention": lambda: fed("Attention", *[noise(1, 1, 2**15, 32)] * 3, opset=23),
    "Det": lambda: fed("Det", noise(2000, 2000)),
    "LSTM": lambda: fed(
        "LSTM", noise(30, 1024, 1), noise(1, 4096, 1), noise(1, 4096, 1024), hidden_size=1024
    ),
    "Pow": lambda: fed("Pow", noise(2**13, 1, dtype=np.float64), noise(2**13, dtype=np.float64)),
    "RandomNormal": lambda: fed("RandomNormal", shape=[8 * MANY]),
    "Multinomial": lambda: fed("Multinomial", noise(1, 2**16), sample_size=2 * MANY),
    "BlackmanWindow": lambda: fed("BlackmanWindow", 8 * MANY),
    "Cast to string": lambda: fed("Cast", noise(MANY // 4), to=8),
    "RegexFullMatch": lambda: fed("RegexFullMatch", [letters(60_000)] * 20, pattern="[ab]*a.{99}"),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", LONG)
def test_a_long_operator_stops_soon_after_its_deadline(name, threads):
    model, inputs = LONG[name]()
    loaded = engine.load(model, threads=threads)
    loaded.bind(inputs)
    start = time.thread_time()
    with pytest.raises(engine.RunError, match="DEADLINE_EXCEEDED"):
        loaded.execute(DEADLINE)
    assert time.thread_time() - start < DEADLINE + MOST_CPU_SECONDS


def test_a_search_that_could_not_be_stopped_is_refused_and_the_expression_works_on():
    model, inputs = fed("RegexFullMatch", [letters(2**22)], pattern="[ab]*a[ab]{999}")
    loaded = engine.load(model)
    with pytest.raises(engine.RunError, match="RESOURCE_EXHAUSTED.*too complex for a text"):
        loaded.run(inputs)
    with pytest.raises(engine.RunError, match="DEADLINE_EXCEEDED"):
        loaded.run(inputs, timeout=0.001)
    text = letters(20_000)
    assert loaded.run({"x0": np.array([text], object)})[0][0] == (text[-1000] == "a")


def test_a_simple_expression_may_search_a_text_of_any_length():
    model, inputs = fed("RegexFullMatch", [letters(2**24)], pattern="[ab]*a?[ab]{3}")
    assert engine.load(model).run(inputs)[0].tolist() == [True]
