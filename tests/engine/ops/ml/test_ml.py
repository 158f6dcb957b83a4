"""ai.onnx.ml."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support import engine, oracle

TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TYPES = [np.float32, np.float64, np.int64, np.int32]


def ml(op_type, x, outputs=1, version=3, constants=None, **attributes):
    return engine.node_model(
        op_type, {"x": x}, version, constants, outputs, domain="ai.onnx.ml", **attributes
    )


def agree(op_type, x, outputs=1, judge="onnxruntime", **attributes):
    oracle.assert_agrees(ml(op_type, x, outputs, **attributes), {"x": x}, judge, atol=2e-5)


def run(op_type, x, outputs=1, **attributes):
    return engine.load(ml(op_type, x, outputs, **attributes)).run({"x": x})


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def features(rows, dtype=np.float32):
    """Few distinct values, so that many meet a threshold exactly."""
    values = [-2, -1, 0, 1, 2]
    if np.dtype(dtype).kind == "f":
        values += [-0.0, 0.5, np.nan, np.inf, -np.inf]
    return np.random.default_rng(rows).choice(values, (rows, 5)).astype(dtype)


def forest(prefix, targets, trees=11, depth=4, modes=MODES, lowest=-1.0):
    random = np.random.default_rng(trees)
    nodes, votes = [], []

    def grow(tree, ids, left):
        own = next(ids)
        node = [tree, own, 0, 0.0, "LEAF", 0, 0, 0]
        nodes.append(node)
        if left == 0 or random.random() < 0.15:
            votes.extend([tree, own, target, random.uniform(lowest, 1)] for target in targets)
        else:
            threshold = float(random.choice([-1, 0, 0.5, 1, np.inf]))
            node[2:5] = int(random.integers(5)), threshold, str(random.choice(modes))
            node[5:] = grow(tree, ids, left - 1), grow(tree, ids, left - 1), int(random.integers(2))
        return own

    for tree in range(trees):
        grow(tree, iter(range(1 << 20)), depth)
    names = "treeids nodeids featureids values modes truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in [*names.split(), "missing_value_tracks_true"]]
    names += [f"{prefix}_{name}" for name in ["treeids", "nodeids", "ids", "weights"]]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return {name: list(column) for name, column in zip(names, columns, strict=True)}


@pytest.mark.parametrize("rows", [0, 1, 7, 8, 300, 1003])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_trees_take_every_kind_of_branch_with_missing_values(rows, dtype):
    x = features(rows, dtype)
    model = ml("TreeEnsembleRegressor", x, n_targets=2, **forest("target", [0, 1]))
    oracle.assert_agrees(model, {"x": x})


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 3])
def test_regressor_aggregates_and_transforms(aggregate, transform, targets):
    agree(
        "TreeEnsembleRegressor",
        features(20),
        n_targets=targets,
        aggregate_function=aggregate,
        post_transform=transform,
        base_values=[0.5, 0.0, -1.0][:targets],
        **forest("target", {0, targets - 1}),
    )


def test_nodes_may_be_listed_in_any_order():
    x, trees = features(30), forest("target", [0])
    wanted = oracle.expected(ml("TreeEnsembleRegressor", x, n_targets=1, **trees), {"x": x})
    order = np.arange(len(trees["nodes_nodeids"]))
    np.random.default_rng(0).shuffle(order[len(order) // 2 :])
    for name in filter(lambda name: name.startswith("nodes_"), trees):
        trees[name] = [trees[name][i] for i in order]
    oracle.assert_same(run("TreeEnsembleRegressor", x, n_targets=1, **trees), wanted)


def test_deep_trees_reach_their_leaves():
    agree("TreeEnsembleRegressor", features(70), n_targets=1, **forest("target", [0], 3, 13))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [7, 3, 9]}, {"classlabels_strings": "abc"}]
)
def test_classifier_picks_the_best_of_many_classes(dtype, labels):
    labels = {name: list(values) for name, values in labels.items()}
    trees = forest("class", [0, 1, 2])
    agree(
        "TreeEnsembleClassifier",
        features(33, dtype),
        2,
        post_transform="SOFTMAX",
        **labels,
        **trees,
    )


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("lowest", [-1.0, 0.0])
@pytest.mark.parametrize(("voted", "base"), [(0, None), (0, [0.1]), (1, None)])
def test_two_classes_with_one_score_follow_onnx_runtime(transform, lowest, voted, base):
    agree(
        "TreeEnsembleClassifier",
        features(40),
        2,
        classlabels_int64s=[5, 7],
        post_transform=transform,
        base_values=base,
        **forest("class", [voted], trees=1, depth=5, lowest=lowest),
    )


def stump(**changes):
    return {
        "n_targets": 1,
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [0, 0, 0],
        "nodes_values": [0.5, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "target_treeids": [0, 0],
        "target_nodeids": [1, 2],
        "target_ids": [0, 0],
        "target_weights": [0.25, 0.75],
    } | changes


@pytest.mark.parametrize(
    ("targets", "weights", "judge"),
    [
        (1, [3.0, 3, 5, 5], "onnxruntime"),
        (2, [3.0, 3, 5, 5], "onnxruntime"),
        (1, [1.0, 2, 3, 4], "reference"),
    ],
)
def test_a_vote_counts_once_only_where_a_one_target_leaf_repeats_it(targets, weights, judge):
    votes = {"target_treeids": [0] * 4, "target_nodeids": [1, 1, 2, 2], "target_ids": [0] * 4}
    trees = stump(n_targets=targets, target_weights=weights, **votes)
    agree("TreeEnsembleRegressor", np.float32([[0], [1]]), judge=judge, **trees)


def test_a_double_threshold_is_not_rounded_for_float_features():
    x = np.array([[0.1], [np.nextafter(np.float32(0.1), np.float32(0))]], np.float32)
    threshold = numpy_helper.from_array(np.array([0.1, 0, 0]))  # Just below float32's 0.1.
    trees = stump(nodes_values=None, nodes_values_as_tensor=threshold)
    assert run("TreeEnsembleRegressor", x, **trees)[0].tolist() == [[0.75], [0.25]]


def test_probit_matches_onnx_runtime():
    agree("TreeEnsembleRegressor", floats(9, 1), **stump(post_transform="PROBIT"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle|no root"),
        ({"nodes_modes": ["BRANCH_LEQ"] * 3, "nodes_truenodeids": [1, 2, 1]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "node 9 of tree 0"),
        ({"nodes_nodeids": [0, 1, 1]}, "defined twice"),
        ({"nodes_values": [0.5]}, "nodes_values.*3 values"),
        ({"nodes_featureids": [-1, 0, 0]}, "nodes_featureids"),
        ({"nodes_featureids": [5, 0, 0]}, "at least 6 features"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "nodes_modes"),
        ({"target_ids": [0, 1]}, "target_ids"),
        ({"target_nodeids": [1, 3]}, "target_nodeids"),
        ({"n_targets": 1 << 60}, "number of targets"),
        ({"base_values": [1.0, 2.0]}, "base_values"),
    ],
)
def test_malformed_trees_are_refused_at_load(changes, words):
    with pytest.raises(engine.Refused, match=words):
        engine.load(ml("TreeEnsembleRegressor", features(2), **stump(**changes)))


def indexed_trees(dtype, **changes):
    def tensor(values, kind=dtype):
        return numpy_helper.from_array(np.array(values, kind))

    return {
        "version": 5,
        "n_targets": 2,
        "tree_roots": [0, 2],
        "nodes_featureids": [0, 1, 2],
        "nodes_modes": tensor([6, 1, 6], np.uint8),
        "nodes_splits": tensor([0, 0.5, 0]),
        "membership_values": tensor([2, -1, 0.5, np.nan, 1, np.nan]),
        "nodes_missing_value_tracks_true": [1, 0, 0],
        "nodes_truenodeids": [1, 0, 3],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 0],
        "nodes_falseleafs": [1, 1, 1],
        "leaf_targetids": [0, 1, 0, 1],
        "leaf_weights": tensor([1, 2, 4, 8]),
    } | changes


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tree_ensemble_tests_membership(dtype):
    agree("TreeEnsemble", features(90, dtype), judge="reference", **indexed_trees(dtype))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tree_roots": [3]}, "tree_roots"),
        ({"nodes_truenodeids": [0, 0, 3]}, "cycle"),
        ({"nodes_truenodeids": [1, 0, 4]}, "nodes_truenodeids"),
        ({"membership_values": None}, "membership_values"),
        ({"aggregate_function": 4}, "aggregate_function"),
    ],
)
def test_malformed_indexed_trees_are_refused_at_load(changes, words):
    with pytest.raises(engine.Refused, match=words):
        engine.load(ml("TreeEnsemble", features(2), **indexed_trees(np.float32, **changes)))


def test_trees_that_all_share_one_long_chain_are_refused():
    count = 1000
    ends = [0] * (count - 1) + [1]
    chain = indexed_trees(
        np.float32,
        tree_roots=[0] * count,
        nodes_featureids=[0] * count,
        nodes_modes=numpy_helper.from_array(np.zeros(count, np.uint8)),
        nodes_splits=numpy_helper.from_array(np.zeros(count, np.float32)),
        membership_values=None,
        nodes_missing_value_tracks_true=None,
        nodes_truenodeids=[*range(1, count), 0],
        nodes_falsenodeids=[*range(1, count), 0],
        nodes_trueleafs=ends,
        nodes_falseleafs=ends,
    )
    with pytest.raises(engine.Refused, match="share their nodes"):
        engine.load(ml("TreeEnsemble", features(2), **chain))


def test_a_long_label_cannot_be_repeated_past_the_memory_budget():
    labels = {"classlabels_strings": ["x" * 1_000_000, "y"], "intercepts": [1.0, 0.0]}
    with engine.memory_budget(1 << 30), pytest.raises(engine.RunError, match="set_memory_budget"):
        run("LinearClassifier", floats(100_000, 1), 2, coefficients=[0.0, 0.0], **labels)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("rows", [1, 2, 5])
def test_linear_models(transform, rows):
    x = floats(37, 19)
    model = {
        "coefficients": (floats(rows * 19, seed=1) / 4).tolist(),
        "intercepts": floats(rows, seed=2).tolist(),
        "post_transform": transform,
    }
    agree("LinearRegressor", x, targets=rows, **model)
    agree("LinearClassifier", x, 2, classlabels_strings=list("abcde"[: max(rows, 2)]), **model)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("classes", [2, 3, 5])
@pytest.mark.parametrize("calibrated", [False, True])
def test_support_vector_classifier(kernel, classes, calibrated):
    counts = [3, 1, 4, 2, 2][:classes]
    pairs = classes * (classes - 1) // 2
    platt = {"prob_a": (-abs(floats(pairs))).tolist(), "prob_b": floats(pairs, seed=5).tolist()}
    agree(
        "SVMClassifier",
        floats(21, 6),
        2,
        kernel_type=kernel,
        kernel_params=[0.2, 0.5, 3.0],
        vectors_per_class=counts,
        support_vectors=floats(sum(counts) * 6, seed=1).tolist(),
        coefficients=floats(sum(counts) * (classes - 1), seed=2).tolist(),
        rho=floats(pairs, seed=3).tolist(),
        classlabels_ints=list(range(10, 10 + classes)),
        **(platt if calibrated else {}),
    )


@pytest.mark.parametrize("one_class", [0, 1])
@pytest.mark.parametrize("vectors", [0, 4])
def test_support_vector_regressor(one_class, vectors):
    agree(
        "SVMRegressor",
        floats(9, 6),
        kernel_type="RBF",
        kernel_params=[0.2, 0.0, 3.0],
        n_supports=vectors,
        support_vectors=floats(vectors * 6, seed=1).tolist() or None,
        coefficients=floats(vectors or 6, seed=2).tolist(),
        rho=[0.05],
        one_class=one_class,
    )


@pytest.mark.parametrize(
    ("op_type", "attributes", "words"),
    [
        ("LinearRegressor", {"coefficients": [1.0, 2.0]}, "reads 2 features"),
        ("LinearRegressor", {"coefficients": [1.0] * 3, "targets": 0}, "coefficients"),
        ("SVMRegressor", {"coefficients": [1.0], "n_supports": 2, "rho": [0.0]}, "support_vectors"),
        ("Scaler", {"scale": [1.0, 2.0], "offset": [0.0]}, "3 values"),
        ("Imputer", {"imputed_value_int64s": [1]}, "imputed_value_floats"),
        ("ZipMap", {"classlabels_int64s": [1, 2]}, "2 class labels"),
        ("OneHotEncoder", {"cats_strings": ["a"]}, "string keys"),
        ("LabelEncoder", {"keys_floats": [1.0], "values_int64s": [1, 2]}, "one for each key"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(op_type, attributes, words):
    with pytest.raises(engine.Refused, match=words):
        engine.load(ml(op_type, floats(2, 3), **attributes))


@pytest.mark.parametrize("dtype", TYPES)
def test_numeric_features(dtype):
    x = (floats(6, 3) * 3).astype(dtype)
    x[1] = 0
    agree("Scaler", x, scale=[1.0, 2.0, 0.5], offset=[0.5, 0.0, -1.0])
    agree("Scaler", x, scale=[2.0], offset=[0.5])
    agree("Binarizer", x, judge="reference", threshold=1.0)
    agree("ArrayFeatureExtractor", x, constants={"indices": np.array([[2, 0], [2, 1]])})
    agree("ArrayFeatureExtractor", x[0], constants={"indices": np.array([1])})
    agree("OneHotEncoder", x.astype(np.int64) if dtype == np.int32 else x, cats_int64s=[2, 0, -1])
    agree("FeatureVectorizer", x, constants={"other": x}, inputdimensions=[2, 4])
    for norm in ["MAX", "L1", "L2"]:
        agree("Normalizer", x, norm=norm)


def test_imputer_replaces_nan_or_a_number():
    x = np.array([[np.nan, 1], [2, np.nan]], np.float32)
    agree("Imputer", x, imputed_value_floats=[7.0, 8.0], replaced_value_float=np.nan)
    agree("Imputer", np.array([[0, 3]]), imputed_value_int64s=[9], replaced_value_int64=3)


def test_encoders_translate_both_ways():
    words, numbers = np.array([["b", "é"], ["?", "a"]], object), np.array([2, 0, 5, -1])
    for x in (words, numbers):
        agree("LabelEncoder", x, version=1, classes_strings=["a", "b", "é"], default_string="none")
        agree("CategoryMapper", x, cats_strings=["a", "é"], cats_int64s=[5, 2], default_int64=9)
    agree("LabelEncoder", words, keys_strings=["a", "b"], values_floats=[1.5, 2.5])
    agree("OneHotEncoder", words, cats_strings=["a", "b", "é"])
    x = np.array([np.nan, -0.0, 3], np.float32)
    agree("LabelEncoder", x, version=4, keys_floats=[0.0, np.nan], values_strings=["zero", "nan"])


def test_bad_requests_name_the_value():
    with pytest.raises(engine.RunError, match='"z"'):
        run("OneHotEncoder", np.array(["a", "z"], object), cats_strings=["a"], zeros=0)
    inputs = {"x": floats(2, 3), "indices": np.array([3])}
    model = engine.node_model("ArrayFeatureExtractor", inputs, 1, domain="ai.onnx.ml")
    with pytest.raises(engine.RunError, match="index 3"):
        engine.load(model).run(inputs)


def test_zip_map_gives_scores_and_labels():
    x = floats(4, 2)
    model = engine.load(ml("ZipMap", x, classlabels_strings=["no", "yes"]))
    np.testing.assert_array_equal(model.run({"x": x})[0], x)
    assert model.report.outputs[0].class_labels.tolist() == ["no", "yes"]


def run_on_map(op_type, keys, values, **attributes):
    key_type, value_type = (helper.np_dtype_to_tensor_dtype(a.dtype) for a in (keys, values))
    entry = helper.make_map_type_proto(key_type, helper.make_tensor_type_proto(value_type, []))
    model = ml(op_type, keys, **attributes)
    model.graph.input[0].CopyFrom(onnx.ValueInfoProto(name="x", type=entry))
    loaded = engine.load(model)
    names = [spec.name for spec in loaded.report.inputs]
    return loaded.run(dict(zip(names, (keys, values), strict=True)))[0].tolist()


def test_maps_come_as_keys_and_values():
    values = np.array([1.5, 2.5, 3.5], np.float32)
    words, numbers = np.array(["c", "?", "a"], object), np.array([3, 9, 0])
    assert run_on_map("DictVectorizer", words, values, string_vocabulary=list("abca")) == [
        [3.5, 0, 1.5, 3.5]
    ]
    assert run_on_map("CastMap", numbers, values, cast_to="TO_INT64") == [[3, 1, 2]]
    assert run_on_map("CastMap", numbers, values, map_form="SPARSE", max_map=4) == [
        [3.5, 0, 0, 1.5]
    ]
    with pytest.raises(engine.RunError, match="twice"):
        run_on_map("CastMap", np.array([1, 2, 1]), values)
    with pytest.raises(engine.RunError, match="is no float32"):
        run_on_map("CastMap", numbers, words)
