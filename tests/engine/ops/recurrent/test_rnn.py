"""RNN, GRU, LSTM and DynamicQuantizeLSTM."""

import numpy as np
import pytest

from tests.support import engine, oracle

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def operands(op_type, steps=5, batch=3, width=7, hidden=9, directions=1):
    random = np.random.default_rng(0)

    def floats(*shape):
        return (random.normal(size=shape) / np.sqrt(shape[-1])).astype(np.float32)

    rows = GATES[op_type] * hidden
    values = {
        "X": floats(steps, batch, width) * 3,
        "W": floats(directions, rows, width),
        "R": floats(directions, rows, hidden),
        "B": floats(directions, 2 * rows),
        "lengths": np.array([steps, 0, steps // 2, 1] * batch, np.int32)[:batch],
        "h": floats(directions, batch, hidden),
    }
    if op_type == "LSTM":
        values |= {"c": floats(directions, batch, hidden), "P": floats(directions, 3 * hidden)}
    return values


def layer(op_type, values, constant=("W", "R"), opset=14, outputs=None, **attributes):
    inputs = {name: value for name, value in values.items() if name not in constant}
    model = engine.node_model(
        op_type,
        inputs,
        opset,
        {name: values[name] for name in constant},
        outputs or (3 if "LSTM" in op_type else 2),
        [name if value is not None else "" for name, value in values.items()],
        **attributes,
    )
    return model, inputs


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("constant", [(), ("W", "R", "B")])
def test_every_input_in_every_direction(op_type, direction, constant):
    values = operands(op_type, directions=1 + (direction == "bidirectional"))
    oracle.assert_agrees(*layer(op_type, values, constant, hidden_size=9, direction=direction))


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("outputs", [["y"], ["", "last"]])
def test_optional_inputs_and_outputs_may_be_left_out(op_type, outputs):
    values = {name: operands(op_type)[name] for name in "XWR"}
    oracle.assert_agrees(*layer(op_type, values, outputs=outputs, hidden_size=9))


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {"clip": 0.4}),
        ("RNN", {"activations": ["Relu"]}),
        ("GRU", {"clip": 0.4}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"activations": ["Sigmoid", "Softsign"]}),
        ("GRU", {"activations": ["Sigmoid", "Elu"], "activation_alpha": [0.7]}),
        ("LSTM", {"clip": 0.4}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.3, 0.1, 0.8],
                "activation_beta": [0.4, 1.5],
            },
        ),
        (
            "LSTM",
            {
                "activations": ["Sigmoid", "ThresholdedRelu", "Affine"],
                "activation_alpha": [0.2, 0.5],
                "activation_beta": [0.1],
            },
        ),
    ],
)
def test_attributes(op_type, attributes):
    oracle.assert_agrees(*layer(op_type, operands(op_type), hidden_size=9, **attributes))


@pytest.mark.parametrize("op_type", GATES)
def test_batch_first_is_the_same_layer_transposed(op_type):
    values = operands(op_type, directions=2)
    attributes = {"hidden_size": 9, "direction": "bidirectional"}
    y, *states = oracle.expected(*layer(op_type, values, **attributes))
    values |= {name: values[name].swapaxes(0, 1) for name in values.keys() & set("Xhc")}
    model, inputs = layer(op_type, values, layout=1, **attributes)
    wanted = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    oracle.assert_same(engine.load(model).run(inputs), wanted)


@pytest.mark.parametrize("op_type", GATES)
def test_first_version_without_hidden_size(op_type):
    values = operands(op_type)
    wanted = oracle.expected(*layer(op_type, values, hidden_size=9))
    model, inputs = layer(op_type, values, opset=1, output_sequence=1)
    oracle.assert_same(engine.load(model).run(inputs), wanted)


@pytest.mark.parametrize("op_type", ["GRU", "LSTM"])
@pytest.mark.parametrize("batch", [1, 2, 9])
def test_weights_larger_than_the_cache(op_type, batch):
    values = operands(op_type, steps=4, batch=batch, hidden=300)
    oracle.assert_agrees(*layer(op_type, values, hidden_size=300))


@pytest.mark.parametrize("per_column", [False, True])
def test_dynamically_quantized_lstm(per_column):
    values = operands("LSTM", directions=2) | {"lengths": None}
    for name in "WR":
        # Seven bits, with which ONNX Runtime's products cannot saturate.
        values[name] = np.clip(values[name] * 60, -63, 63).astype(np.int8).swapaxes(1, 2).copy()
        shape = (2, 36) if per_column else (2,)
        values[f"{name}_scale"] = np.linspace(0.01, 0.02, np.prod(shape), dtype="f").reshape(shape)
        values[f"{name}_zero"] = np.zeros(shape, np.int8)
    model, inputs = layer(
        "DynamicQuantizeLSTM",
        values,
        [name for name in values if name[0] in "WR"],
        domain="com.microsoft",
        hidden_size=9,
        direction="bidirectional",
    )
    oracle.assert_agrees(model, inputs, atol=2e-3)


@pytest.mark.parametrize(
    ("changes", "attributes", "words"),
    [
        ({}, {"hidden_size": 8}, "W must be"),
        ({}, {"direction": "bidirectional"}, "W must be"),
        ({}, {"activations": ["Tanh"]}, "3 functions"),
        ({}, {"activations": ["Tanh", "Tanh", "Sine"]}, "Sine"),
        ({}, {"clip": -1.0}, "clip"),
        ({"h": np.zeros((1, 2, 9), np.float32)}, {}, "initial_h"),
        ({"P": np.zeros((1, 9), np.float32)}, {}, "P must be"),
    ],
)
def test_what_does_not_fit_is_refused(changes, attributes, words):
    with pytest.raises(engine.Refused, match=words):
        engine.load(layer("LSTM", operands("LSTM") | changes, **attributes)[0])


def test_a_length_beyond_the_sequence_is_an_error():
    model, inputs = layer("GRU", operands("GRU") | {"lengths": np.array([1, 6, 1], np.int32)})
    with pytest.raises(engine.RunError, match="element 1 is 6"):
        engine.load(model).run(inputs)
