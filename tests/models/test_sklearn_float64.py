"""float64 exports of scikit-learn estimators, held to the estimators' own predictions.

ONNX Runtime refuses most of these files, so it judges only the repaired copies.
"""

import subprocess

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, svm
from sklearn.base import is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tests.models import zoo
from tests.support import engine
from tests.support.server import ONNXD, Server

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SEEDED = {"random_state": 0}
FEW = {"n_estimators": 8, **SEEDED}
SHALLOW = DecisionTreeClassifier(max_depth=2, **SEEDED)
ESTIMATORS = {
    "logistic": make_pipeline(StandardScaler(), linear_model.LogisticRegression()),
    "ridge": linear_model.Ridge(),
    "polynomial": make_pipeline(PolynomialFeatures(), linear_model.Ridge()),
    "tree": DecisionTreeRegressor(**SEEDED),
    "forest-regressor": ensemble.RandomForestRegressor(**FEW),
    "forest-classifier": ensemble.RandomForestClassifier(**FEW),
    "boosting": ensemble.GradientBoostingRegressor(**FEW),
    "histogram-boosting": ensemble.HistGradientBoostingRegressor(max_iter=8),
    "bagging": ensemble.BaggingRegressor(**FEW),
    "adaboost-regressor": ensemble.AdaBoostRegressor(**FEW),
    "adaboost-classifier": ensemble.AdaBoostClassifier(**FEW),
    "voting": ensemble.VotingRegressor(
        [("tree", DecisionTreeRegressor(**SEEDED)), ("ridge", linear_model.Ridge())]
    ),
    "calibrated": CalibratedClassifierCV(SHALLOW, cv=2),
    "one-vs-rest": OneVsRestClassifier(linear_model.LogisticRegression()),
    "naive-bayes": GaussianNB(),
    "discriminant": LinearDiscriminantAnalysis(),
    "neighbours-classifier": KNeighborsClassifier(),
    "neighbours-regressor": KNeighborsRegressor(),
    "perceptron": MLPClassifier([8], max_iter=50, **SEEDED),
    "support-vectors": svm.SVR(),
    "gaussian-process": GaussianProcessRegressor(alpha=0.1),
    "pca": PCA(3),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


def predictions(estimator, rows):
    if is_classifier(estimator):
        return [estimator.predict(rows), estimator.predict_proba(rows)]
    if is_regressor(estimator):
        return [estimator.predict(rows)[:, None]]
    return [estimator.transform(rows)]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_export_predicts_like_its_estimator(server, name, tmp_path):
    table, classes = load_wine(return_X_y=True)
    # The noise keeps rows off the trees' thresholds, and distances from tying.
    table = StandardScaler().fit_transform(table) + np.random.default_rng(0).normal(
        0, 0.01, table.shape
    )
    rows, estimator = table[1::2, :5], ESTIMATORS[name]
    estimator.fit(table[::2, :5], classes[::2] if is_classifier(estimator) else table[::2, 6])
    model, path, repaired = to_onnx(estimator, rows), tmp_path / "a.onnx", tmp_path / "b.onnx"
    onnx.save(model, path)
    assert server.upload(name, path).report.verdict != "rejected"
    subprocess.run([ONNXD, "check", path, "--fix", repaired], check=True, capture_output=True)
    assert engine.check(repaired).findings == []

    served = server.infer(name, {"X": rows})
    answers = [served]
    if name != "support-vectors":  # ONNX Runtime has no float64 kernel for SVMRegressor.
        answers.append(zoo.run_reference(zoo.reference_session(repaired), {"X": rows}))
    for output, wanted in zip(model.graph.output, predictions(estimator, rows), strict=True):
        if declared := output.type.tensor_type.elem_type:
            assert served[output.name].dtype == onnx.helper.tensor_dtype_to_np_dtype(declared)
        for answer in answers:
            assert zoo.relative_error(answer[output.name], wanted) <= 1e-5
