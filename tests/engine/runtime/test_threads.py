"""Work that is partitioned for many threads gives the same results, and little more scratch."""

import numpy as np
import pytest

from tests.support import engine

RANDOM = np.random.default_rng(0)
THREADS = [1, 2, 7, 64]


def run(op_type, threads, *operands, **attributes):
    inputs = {f"x{i}": operand for i, operand in enumerate(operands)}
    model = engine.node_model(op_type, inputs, opset=18, **attributes)
    return engine.load(model, threads=threads).run(inputs)


def scattered(data, places, updates, reduction):
    """NumPy applies repeated indices in order too."""
    result = data.copy()
    if reduction == "add":
        np.add.at(result, places, updates)
    else:
        result[places] = updates
    return result


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize("threads", THREADS)
def test_scatters_keep_the_order_of_repeated_indices(threads, reduction):
    data = RANDOM.random((50, 70), np.float32)
    rows = RANDOM.integers(0, 50, (3000, 1))
    updates = RANDOM.random((3000, 70), np.float32)
    (result,) = run("ScatterND", threads, data, rows, updates, reduction=reduction)
    np.testing.assert_array_equal(result, scattered(data, rows[:, 0], updates, reduction))

    columns = RANDOM.integers(0, 70, (50, 4200))
    updates = updates.reshape(columns.shape)
    (result,) = run("ScatterElements", threads, data, columns, updates, axis=1, reduction=reduction)
    places = (np.arange(50)[:, None], columns)
    np.testing.assert_array_equal(result, scattered(data, places, updates, reduction))


@pytest.mark.parametrize("order", ["random", "sorted", "equal"])
def test_long_lines_are_sorted_as_numpy_sorts_them(order):
    x = RANDOM.integers(0, 100_000, 300_000).astype(np.float32)
    x = {"random": x, "sorted": np.sort(x), "equal": np.ones_like(x)}[order]
    for count in (70_000, len(x)):
        _, indices = run("TopK", 2, x, np.array([count]), outputs=2)
        np.testing.assert_array_equal(indices, np.argsort(-x, kind="stable")[:count])
    np.testing.assert_array_equal(run("Unique", 2, x)[0], np.unique(x))


@pytest.mark.parametrize("threads", THREADS)
def test_encoders_find_every_element_and_the_first_unknown_one(threads):
    x = RANDOM.integers(0, 3, 20_000)
    options = {"domain": "ai.onnx.ml", "cats_int64s": [0, 1, 2], "zeros": 0}
    np.testing.assert_array_equal(run("OneHotEncoder", threads, x, **options)[0], np.eye(3)[x])
    x[[9000, 19_000]] = 5
    with pytest.raises(engine.RunError, match="element 9000 "):
        run("OneHotEncoder", threads, x, **options)


def test_scratch_is_only_for_the_threads_that_have_work():
    inputs = {"x": RANDOM.random(100_000, np.float32)}
    model = engine.node_model("TopK", inputs, constants={"k": np.array([5])}, outputs=2)
    held = []
    for threads in (1, 64):
        loaded = engine.load(model, threads=threads)
        before = engine.memory_in_use()
        loaded.run(inputs)
        held.append(engine.memory_in_use() - before)
    assert held[0] > 100_000 and held[1] < 1.1 * held[0]
