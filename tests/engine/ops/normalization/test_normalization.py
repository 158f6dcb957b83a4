import numpy as np
import pytest

from tests.support import engine
from tests.support.one_node import check_node, normal, run_node
from tests.support.oracle import assert_same

MICROSOFT = {"domain": "com.microsoft"}


@pytest.mark.parametrize("scale_shape", [(5, 19), (19,), (5, 1), (3, 5, 19)])
def test_scale_and_bias_broadcast(scale_shape):
    x, scale, bias = normal(3, 5, 19), normal(*scale_shape), normal(*scale_shape, seed=1)
    check_node("LayerNormalization", x, scale, bias, axis=1, outputs=3, against="reference")
    check_node("RMSNormalization", x, scale, axis=1, opset=23, against="reference")


def test_a_large_mean_does_not_swamp_the_variance():
    x = (normal(2, 384) + 1000).astype(np.float64)
    wanted = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    got = run_node("LayerNormalization", x.astype(np.float32), np.ones(384, np.float32))
    assert_same(got, wanted.astype(np.float32), atol=1e-3)


def test_group_scales_changed_meaning_in_opset_21():
    x, scale, bias = normal(2, 6, 7), normal(3), normal(3, seed=1)
    by_group = run_node("GroupNormalization", x, scale, bias, num_groups=3, opset=18)
    check_node("GroupNormalization", x, scale.repeat(2), bias.repeat(2), num_groups=3)
    assert_same(
        by_group, run_node("GroupNormalization", x, scale.repeat(2), bias.repeat(2), num_groups=3)
    )
    with pytest.raises(engine.Refused, match="6 channels cannot be cut into 4 groups"):
        run_node("GroupNormalization", x, normal(6), normal(6), num_groups=4)


def test_instance_lp_and_mean_variance_normalization():
    x = normal(2, 3, 9, 5)
    check_node("InstanceNormalization", x, normal(3), normal(3, seed=1))
    check_node("MeanVarianceNormalization", x)
    x[0] = 0
    for p in (1, 2):
        check_node("LpNormalization", x, p=p, axis=2)


def test_onnx_runtime_writes_normalizations_into_old_opsets():
    check_node("LayerNormalization", normal(2, 3, 8), normal(8), normal(8, seed=1), opset=11)
    check_node("SimplifiedLayerNormalization", normal(2, 3, 8), normal(8), opset=14)


@pytest.mark.parametrize("skip_shape", [(2, 3, 20), (3, 20)])
def test_skip_normalizations(skip_shape):
    x, skip = normal(2, 3, 20), normal(*skip_shape, seed=1)
    scale, beta, bias = (normal(20, seed=seed) for seed in range(3))
    options = {"outputs": ["y", "", "", "sum"], "epsilon": 1e-3, **MICROSOFT}
    check_node("SkipLayerNormalization", x, skip, scale, beta, bias, **options)
    check_node("SkipLayerNormalization", x, skip, scale, **MICROSOFT)
    check_node("SkipSimplifiedLayerNormalization", x, skip, scale, bias, **options)


def test_embeddings_are_summed_and_normalized():
    ids, segments = np.int32([[4, 0, 2], [1, 1, 3]]), np.int32([[0, 1, 1], [0, 0, 0]])
    tables = normal(5, 12), normal(6, 12), normal(2, 12), normal(12), normal(12, seed=1)
    mask, positions = np.int32([[1, 1, 0], [1, 1, 1]]), np.int32([[5, 0, 2]])
    name = "EmbedLayerNormalization"
    check_node(name, ids, segments, *tables, mask, outputs=3, **MICROSOFT)
    check_node(name, ids, segments, *tables, mask, positions, outputs=2, **MICROSOFT)
    with pytest.raises(engine.RunError, match=r"word 5 is outside \[0, 4\]"):
        run_node(name, ids + 1, segments, *tables, **MICROSOFT)


@pytest.mark.parametrize("types", ["f4 f2", "f2 f4", "f4 f8", "f8 f4", "f2 f8"])
def test_rms_normalization_has_the_type_of_its_scale(types):
    x_type, scale_type = types.split()
    x, scale = normal(3, 8, dtype=x_type), normal(8, dtype=scale_type)
    wide = x.astype(np.float64)
    wanted = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-5) * scale
    actual = run_node("RMSNormalization", x, scale, opset=23)
    assert actual.dtype == scale.dtype
    np.testing.assert_allclose(actual, wanted, rtol=2e-3 if "f2" in types else 1e-5)


def test_mean_variance_normalization_over_no_axes_takes_all():
    x = normal(3, 4)
    model = engine.text_model(
        "g (float[3,4] x) => (float[3,4] y)"
        "{ y = MeanVarianceNormalization <axes: ints = [], epsilon = 0.5> (x) }",
        29,
    )
    wanted = (x - x.mean()) / (x.std() + 0.5)
    np.testing.assert_allclose(engine.load(model).run({"x": x})[0], wanted, rtol=1e-5)
