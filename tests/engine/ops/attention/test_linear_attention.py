"""com.microsoft's LinearAttention and its gate, against ONNX Runtime."""

import numpy as np
import pytest

from tests.support import engine, oracle
from tests.support.one_node import check_node, normal, run_node

KEY_SIZE, VALUE_SIZE = 7, 19
MICROSOFT = {"domain": "com.microsoft", "outputs": 2}


def operands(tokens, query_heads, key_heads, state_heads):
    """The query, the key, the value, the past state, the decay and beta."""
    return [
        normal(2, tokens, query_heads * KEY_SIZE),
        normal(2, tokens, key_heads * KEY_SIZE, seed=1) / 3,
        normal(2, tokens, state_heads * VALUE_SIZE),
        normal(2, state_heads, KEY_SIZE, VALUE_SIZE),
        -np.abs(normal(2, tokens, state_heads)),
        np.abs(normal(2, tokens, state_heads, seed=1)) / 3,
    ]


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize("heads", [(2, 2, 2), (4, 2, 2), (2, 2, 4), (2, 4, 4)])
def test_update_rules_and_grouped_heads(rule, heads):
    *inputs, decay, beta = operands(5, *heads)
    inputs += [decay if "gated" in rule else None, beta if "delta" in rule else None]
    options = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    check_node("LinearAttention", *inputs, **options, **MICROSOFT)


def test_a_decay_for_each_element_and_one_beta_without_a_past():
    query, key, value, _, _, beta = operands(40, 2, 2, 2)
    inputs = query, key, value, None, -np.abs(key), beta[..., :1]
    check_node("LinearAttention", *inputs, q_num_heads=2, kv_num_heads=2, scale=0.5, **MICROSOFT)


@pytest.mark.parametrize("tokens", [2, 5])
def test_a_window_holds_the_states_after_the_last_tokens(tokens):
    def run(runner, arrays, **options):
        inputs = {f"x{i}": array for i, array in enumerate(arrays)}
        options |= {"q_num_heads": 2, "kv_num_heads": 2, **MICROSOFT}
        return runner(engine.node_model("LinearAttention", inputs, **options), inputs)

    inputs = operands(tokens, 2, 2, 2)
    states = np.zeros((3, *inputs[3].shape), np.float32)
    for length in range(max(tokens - 2, 1), tokens + 1):
        prefix = [array if array.ndim == 4 else array[:, :length] for array in inputs]
        output, states[length - tokens - 1] = run(oracle.expected, prefix)
    inputs[3] = np.stack([inputs[3] + 1, inputs[3] + 2, inputs[3]])
    actual = run(lambda model, fed: engine.load(model).run(fed), inputs, state_window=3)
    oracle.assert_same(actual, [output, states])


def test_operands_that_do_not_fit_are_refused():
    options = {"q_num_heads": 2, "kv_num_heads": 2, **MICROSOFT}
    with pytest.raises(engine.Refused, match="needs the input decay"):
        run_node("LinearAttention", *operands(3, 2, 2, 2)[:4], **options)
    with pytest.raises(engine.Refused, match="must hold heads of 7, whose number divides 2"):
        run_node("LinearAttention", *operands(3, 2, 3, 2), **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("outputs", [1, 2])
def test_the_gate(dtype, outputs):
    inputs = {"a": normal(2, 3, 4, dtype=dtype), "bias": normal(4), "scale": normal(4, seed=1)}
    if outputs == 2:
        inputs["b"] = normal(2, 3, 4, dtype=dtype, seed=1)
    model = engine.node_model(
        "LinearAttentionGate", inputs, outputs=outputs, domain="com.microsoft"
    )
    oracle.assert_agrees(model, inputs, rtol=1e-4 if dtype == np.float32 else 2e-3)
