import numpy as np
import pytest

from tests.support import engine
from tests.support.one_node import check_node, normal, run_node
from tests.support.oracle import assert_same

REFERENCE = {"opset": 24, "against": "reference"}
MICROSOFT = {"domain": "com.microsoft", "num_heads": 2}


@pytest.mark.parametrize("queries", [1, 2, 5, 130])
@pytest.mark.parametrize("causal", [0, 1])
def test_grouped_heads_with_a_cache(queries, causal):
    q, k, v = normal(1, queries, 6 * 12), normal(1, queries, 3 * 12), normal(1, queries, 3 * 20)
    past = normal(1, 3, 9, 12), normal(1, 3, 9, 20)
    options = {"q_num_heads": 6, "kv_num_heads": 3, "is_causal": causal, **REFERENCE}
    check_node("Attention", q, k, v, None, *past, outputs=3, **options)
    check_node("Attention", q, k, v, normal(queries, queries + 9), *past, **options)


@pytest.mark.parametrize("mode", range(4))
def test_scores_can_be_an_output(mode):
    q, k, v = normal(2, 2, 4, 8), normal(2, 2, 6, 8), normal(2, 2, 6, 3)
    options = {"softcap": 2.0, "is_causal": 1, "qk_matmul_output_mode": mode, **REFERENCE}
    if mode == 0:
        # ONNX's reference applies the softcap in this mode too, against the specification.
        options["against"] = "onnxruntime"
    check_node("Attention", q, k, v, normal(4, 6), outputs=4, **options)


@pytest.mark.parametrize("queries", [1, 4, 110])
@pytest.mark.parametrize("window", [(2, -1, 1), (40, 3, 0), (-1, 0, 0), (0, 5, 1)])
def test_sliding_windows_follow_the_past_and_the_lengths(queries, window):
    names = "left_window_size", "right_window_size", "is_causal"
    options = dict(zip(names, window, strict=True)) | {"opset": 25, "against": "reference"}
    q, k, v = normal(2, 4, queries, 8), normal(2, 2, 120, 8), normal(2, 2, 120, 3)
    scores = {"outputs": ["y", "", "", "scores"], "qk_matmul_output_mode": 2}
    check_node("Attention", q, k, v, None, None, None, np.array([3, 117]), **options)
    check_node("Attention", q, k, v, normal(queries, 100), **options, **scores)
    check_node("Attention", q, k[:, :, :queries], v[:, :, :queries], None, k, v, **options)


@pytest.mark.parametrize("queries", [2, 5])
@pytest.mark.parametrize("opset", [23, 24])
def test_a_query_that_sees_no_key_gets_zeros(queries, opset):
    q, k, v = normal(1, 2, queries, 8), normal(1, 2, 6, 8), normal(1, 2, 6, 3)
    q[:, :, 1] = np.inf
    visible = np.ones((queries, 6), bool)
    visible[1, :2] = False
    options = {"is_causal": 1, "qk_matmul_output_mode": 3, "opset": opset, "against": "reference"}
    for mask in (visible, np.where(visible, np.float32(0), np.float32(-np.inf))):
        with np.errstate(invalid="ignore"):
            check_node("Attention", q, k, v, mask, outputs=4, **options)


def test_keys_beyond_the_lengths_are_never_read():
    q, k, v = normal(1, 2, 4, 8), normal(1, 2, 6, 8), normal(1, 2, 6, 3)
    wanted = run_node("Attention", q, k[:, :, :5], v[:, :, :5], opset=24)
    k[:, :, 5], v[:, :, 5] = np.nan, np.nan
    assert_same(run_node("Attention", q, k, v, None, None, None, np.array([5]), opset=24), wanted)


def test_short_masks_and_lengths_hide_keys():
    q, k, v = normal(2, 2, 4, 8), normal(2, 2, 6, 8), normal(2, 2, 6, 3)
    check_node("Attention", q, k, v, np.tri(4, 5, dtype=bool), **REFERENCE)
    check_node("Attention", q, k, v, normal(2, 1, 4, 6), None, None, np.array([2, 5]), **REFERENCE)


def test_a_mask_of_one_column_broadcast_until_opset_24():
    q, k, v = normal(1, 2, 4, 8), normal(1, 2, 6, 8), normal(1, 2, 6, 3)
    mask = np.ones((4, 1), bool)
    assert_same(
        run_node("Attention", q, k, v, mask, opset=23), run_node("Attention", q, k, v, opset=23)
    )
    assert_same(run_node("Attention", q, k, v, mask, opset=24), v[:, :, :1].repeat(4, 2))


def test_heads_that_do_not_fit_are_refused():
    with pytest.raises(engine.Refused, match="multiple of the key's 2"):
        run_node("Attention", normal(1, 3, 4, 8), normal(1, 2, 4, 8), normal(1, 2, 4, 8), opset=23)
    with pytest.raises(engine.Refused, match="cannot be cut into 0 heads"):
        run_node("Attention", normal(1, 4, 8), normal(1, 4, 8), normal(1, 4, 8), opset=23)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    x, tables = normal(2, 3, 4, 10), (normal(7, 3), normal(7, 3, seed=1))
    positions = np.array([[0, 6, 2, 2], [1, 3, 5, 4]])
    options = {"interleaved": interleaved, "rotary_embedding_dim": 6, "opset": 23}
    check_node("RotaryEmbedding", x, *tables, positions, against="reference", **options)
    with pytest.raises(engine.RunError, match=r"position 7 is outside \[0, 6\]"):
        run_node("RotaryEmbedding", x, *tables, positions + 1, **options)


MASKS = [
    None,
    np.int32([3, 5]),
    np.int32([4, 5, 1, 2]),
    np.int32([[1, 1, 0, 1, 0], [1, 1, 1, 1, 1]]),
    np.int32([np.tri(5), np.tri(5).T]),
]


@pytest.mark.parametrize("mask", MASKS)
def test_microsoft_attention_masks(mask):
    weights = normal(6, 28), normal(28)
    sizes = {"qkv_hidden_sizes": [8, 8, 12], **MICROSOFT}
    check_node("Attention", normal(2, 5, 6), *weights, mask, None, normal(1, 2, 5, 5), **sizes)


@pytest.mark.parametrize("length", [1, 4])
def test_microsoft_attention_decodes_with_a_past(length):
    inputs = normal(2, length, 8), normal(8, 24), normal(24), None, normal(2, 2, 2, 3, 4)
    check_node("Attention", *inputs, outputs=2, unidirectional=1, **MICROSOFT)


def test_multi_head_attention():
    q, k, v, bias = normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 8, seed=1), normal(24)
    name = "MultiHeadAttention"
    check_node(name, q, k, v, bias, MASKS[3], normal(2, 1, 3, 5), scale=0.3, **MICROSOFT)
    check_node(name, q, normal(2, 2, 5, 4), normal(2, 2, 5, 4, seed=1), bias, **MICROSOFT)
    past = normal(2, 2, 4, 4), normal(2, 2, 4, 4, seed=1)
    check_node(name, k, k, v, bias, None, None, *past, outputs=3, unidirectional=1, **MICROSOFT)
