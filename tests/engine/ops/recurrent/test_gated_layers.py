"""The layers of hybrid language models, from com.microsoft."""

import numpy as np
import pytest

from tests.support import engine, nodes, oracle
from tests.support.one_node import normal

MICROSOFT = {"domain": "com.microsoft"}


@pytest.mark.parametrize(
    ("length", "taps", "dilation"), [(5, 4, 1), (1, 4, 1), (3, 3, 2), (4, 1, 1)]
)
@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("channels_last", [0, 1])
def test_causal_convolution(length, taps, dilation, with_state, channels_last):
    def sequence(size):
        return normal(2, size, 2, 3) if channels_last else normal(2, 6, size)

    state = sequence((taps - 1) * dilation) if with_state else None
    operands = [sequence(length), normal(6, 1, taps), normal(6), state]
    options = {"dilation": dilation, "channels_last": channels_last, "outputs": 2, **MICROSOFT}
    nodes.agrees(
        "CausalConvWithState", *operands, activation="silu" if with_state else "none", **options
    )


def test_a_state_of_another_length_is_refused():
    operands = [normal(2, 6, 5), normal(6, 1, 4), None, normal(2, 6, 4)]
    nodes.fails("subject", "CausalConvWithState", *operands, outputs=2, **MICROSOFT)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_rms_norm(activation):
    operands = [normal(2, 3, 12), normal(4), normal(2, 3, 12, seed=1)]
    nodes.agrees("GatedRMSNorm", *operands, activation=activation, epsilon=0.1, **MICROSOFT)


def test_gated_add_and_scaled_silu():
    x = normal(2, 3, 4)
    nodes.agrees("GatedAdd", x, normal(2, 3, 4, seed=1), normal(2, 3, 1), **MICROSOFT)
    nodes.agrees("ScaledSiLU", x, alpha=0.3, **MICROSOFT)
    nodes.agrees("ScaledSiLU", x, np.float16(2), alpha=0.3, **MICROSOFT)


def test_requests_can_be_batched():
    model = engine.text_model(
        """g (float[N,6,4] x, float[N,6,2] past) => (float[] y, float[] present) {
            mixed, present = com.microsoft.CausalConvWithState(x, w, , past)
            y = com.microsoft.GatedRMSNorm(mixed, scale, x)
        }""",
        initializers={"w": normal(6, 1, 3), "scale": normal(2)},
    )
    assert engine.load(model).report.rows_independent


@pytest.mark.parametrize("tokens", [(2, 5), (10,)])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("per_key", [(), (4,)])
@pytest.mark.parametrize("gate", ["none", "softplus", "sigmoid"])
def test_gated_delta_net(tokens, packed, per_key, gate):
    qkv = [normal(*tokens, 2, 4), normal(*tokens, 2, 4, seed=1), normal(*tokens, 6, 3)]
    if packed:
        qkv = [np.concatenate([x.reshape(*tokens, -1) for x in qkv], -1), None, None]
    gates = [-abs(normal(*tokens, 6, *per_key)), normal(*tokens, 6, seed=1)]
    parameters = [] if gate == "none" else [normal(6), normal(6, *per_key, seed=1)]
    operands = [*qkv, None, *gates, normal(2, 6, 3, 4), *parameters]
    options = {"gate_activation": gate, "beta_activation": "sigmoid", "qk_l2_norm": 1}
    nodes.agrees("GatedDeltaNet", *operands, outputs=2, **options, **MICROSOFT)


def test_gated_delta_net_with_no_gates_or_state():
    qkv = [normal(2, 5, 2, 4), normal(2, 5, 2, 4, seed=1), normal(2, 5, 2, 3)]
    nodes.agrees("GatedDeltaNet", *qkv, update_rule="linear", scale=0.3, outputs=2, **MICROSOFT)


def test_the_state_of_gated_delta_net_stays_float32_in_a_float16_model():
    qkv = [normal(2, 5, 2, 4, dtype=np.float16, seed=seed) for seed in range(3)]
    operands = [*qkv, None, -abs(normal(2, 5, 2)), normal(2, 5, 2) / 4, normal(2, 2, 4, 4)]
    model, inputs = next(
        nodes.forms("GatedDeltaNet", *operands, qk_l2_norm=1, outputs=2, **MICROSOFT)
    )
    oracle.assert_agrees(model, inputs, rtol=2e-3, atol=1e-3)
