"""Small models that ask for hours of work or terabytes of text meet the deadline or the budget."""

import numpy as np
import pytest

from tests.support import engine
from tests.support.nodes import fails, forms, gives

LONG = "x" * 2**20
MANY = 2**10
MICROSOFT = {"domain": "com.microsoft"}


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def assert_stops(model, inputs):
    with pytest.raises(engine.RunError, match="deadline"):
        engine.load(model).run(inputs, timeout=0.05)


# Each would take many minutes if it ran to its end.
ENDLESS = {
    "LRN": lambda: ([ones(1, 2**20, 1)], {"size": 2**21}),
    "RoiAlign": lambda: (
        [ones(1, 2**19, 1, 1), np.float32([[0, 0, 1, 1]]), [0]],
        {"sampling_ratio": 1024},
    ),
    "GridSample": lambda: (
        [ones(1, 2**7, *[4] * 6), np.zeros((1, 2**17, *[1] * 5, 6), np.float32)],
        {"mode": "cubic"},
    ),
    "CDist": lambda: ([ones(2**12, 2**10, dtype=np.float64)] * 2, MICROSOFT),
    "Inverse": lambda: ([np.eye(2**12, dtype=np.float32)], MICROSOFT),
    "NGramRepeatBlock": lambda: (
        [np.zeros((1, 2**21), np.int64), ones(1, 1)],
        {"ngram_size": 2**20, **MICROSOFT},
    ),
    "TfIdfVectorizer": lambda: (
        [ones(2**17, dtype=np.int64)],
        {
            "mode": "TF",
            "min_gram_length": 1,
            "max_gram_length": 2**16,
            "max_skip_count": 2**16,
            "pool_int64s": [1] * 2**16,
            "ngram_counts": [0] * 2**16,
            "ngram_indexes": [0],
        },
    ),
}


@pytest.mark.parametrize("op_type", ENDLESS)
def test_a_long_kernel_stops_at_the_deadline(op_type):
    operands, attributes = ENDLESS[op_type]()
    assert_stops(*next(forms(op_type, *operands, **attributes)))


# The same for windows, which each algorithm slides in its own way.
ENDLESS_WINDOWS = {
    "in bands": lambda: ("Conv", [ones(4, 1, 2**21), ones(1, 1, 2**19)], {"pads": [1, 1]}),
    "in groups": lambda: ("Conv", [ones(1, 4, 2**21), ones(2, 2, 2**18)], {"group": 2}),
    "depthwise": lambda: (
        "Conv",
        [ones(1, 2, 2**11, 2**12), ones(2, 1, 2**11, 1)],
        {"group": 2, "pads": [2**11, 0, 2**11, 0]},
    ),
    "mostly over padding": lambda: (
        "AveragePool",
        [ones(1, 1, 2**21)],
        {"kernel_shape": [2**20], "pads": [0, 2**22]},
    ),
    "with indices": lambda: (
        "MaxPool",
        [ones(1, 1, 2**21)],
        {"kernel_shape": [2**20], "outputs": 2},
    ),
}


@pytest.mark.parametrize("name", ENDLESS_WINDOWS)
def test_large_windows_stop_at_the_deadline(name):
    op_type, operands, attributes = ENDLESS_WINDOWS[name]()
    assert_stops(*next(forms(op_type, *operands, **attributes)))


def test_the_taps_of_a_sparse_transposed_window_are_found_without_a_search():
    taps = 2**19
    wanted = np.zeros((1, 1, 4 * taps), np.float32)
    wanted[..., : 2 * taps : 2] = 1
    wanted[..., 2 * taps + 1 :: 2] = 2
    x = np.float32([[[1, 2]]])
    gives(wanted, "ConvTranspose", x, ones(1, 1, taps), strides=[2 * taps + 1], dilations=[2])


def test_a_sum_of_one_value_many_times_stops_at_the_deadline():
    inputs = {"x": ones(2**23, dtype=np.float64)}
    assert_stops(engine.node_model("Sum", inputs, order=["x"] * 2**15), inputs)


def test_a_delimiter_that_almost_matches_everywhere_is_searched_in_linear_time():
    text = "x" * 2**24
    gives(([[text]], [1]), "StringSplit", [text], delimiter="x" * 2**22 + "y")


def test_deformable_windows_have_few_axes():
    x, weights, offset = ones(1, 0, *[2] * 29), ones(1, 0, *[1] * 29), ones(1, 29, *[1] * 29)
    fails("6 spatial axes", "DeformConv", x, weights, offset, strides=[2] * 29)


def one_long(*shape):
    texts = np.full(shape, "", object)
    texts.flat[0] = LONG
    return texts


ML = {"domain": "ai.onnx.ml", "opset": 2}
ZEROS = np.zeros(MANY, np.int64)
# None has more outputs than inputs, or none has the text among its inputs.
REPEATS = [
    ("Where", [True, LONG, [""] * MANY], {}),
    ("Resize", [one_long(MANY, 1), None, None, [1, MANY]], {"nearest_mode": "floor"}),
    ("GatherElements", [one_long(MANY), ZEROS], {}),
    ("ArrayFeatureExtractor", [one_long(2, MANY), ZEROS], ML),
    ("LabelEncoder", [ZEROS], {**ML, "keys_int64s": [0], "values_strings": [LONG]}),
    (
        "LabelEncoder",
        [ZEROS],
        {**ML, "keys_int64s": [1], "values_strings": [""], "default_string": LONG},
    ),
]


@pytest.mark.parametrize(("op_type", "operands", "options"), REPEATS)
def test_copies_of_text_count_against_the_budget(op_type, operands, options):
    with engine.memory_budget(256 << 20):
        fails("set_memory_budget", op_type, *operands, **options)


def test_joining_items_that_share_their_text_counts_against_the_budget():
    model = engine.text_model(
        """g (int64 turns) => (string[?,1] y) {
          y = Loop (turns, "") <body = b (int64 i, bool go) => (bool on, string[1] item) {
            on = Identity (go)
            item = Identity (text)
          }>
        }""",
        initializers={"text": np.array([LONG], object)},
    )
    loaded = engine.load(model)
    assert loaded.run({"turns": np.array(2)})[0].tolist() == [[LONG], [LONG]]
    with engine.memory_budget(256 << 20), pytest.raises(engine.RunError, match="set_memory_budget"):
        loaded.run({"turns": np.array(MANY)})
