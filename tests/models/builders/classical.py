"""scikit-learn, XGBoost and LightGBM models, each exported with default options."""

from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxmltools
import pandas
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits, load_wine, make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

from tests.models.zoo import Tensors


def _digits() -> tuple[np.ndarray, np.ndarray]:
    rows, labels = load_digits(return_X_y=True)
    return rows.astype(np.float32), labels


def _save(model: onnx.ModelProto, path: Path, rows: np.ndarray) -> list[Tensors]:
    """Sample 0 has all of `rows`, and sample 1 has one."""
    onnx.save(model, path)
    return [{model.graph.input[0].name: part} for part in (rows, rows[:1])]


def _row_type(rows: np.ndarray) -> list[tuple[str, FloatTensorType]]:
    return [("input", FloatTensorType([None, rows.shape[1]]))]


def pipeline(path: Path) -> list[Tensors]:
    random = np.random.default_rng(0)
    table = pandas.DataFrame(
        {
            "city": pandas.Series(random.choice(["Oslo", "Lima", "Zürich"], 400), dtype=object),
            "plan": pandas.Series(random.choice(["free", "paid"], 400), dtype=object),
            "age": random.uniform(18, 80, 400).astype(np.float32),
            "spend": random.exponential(50, 400).astype(np.float32),
        }
    )
    labels = np.where((table.age > 45) ^ (table.city == "Lima"), "stays", "leaves")
    table.loc[::7, "age"] = np.nan
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["city", "plan"]),
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age", "spend"]),
    )
    model = make_pipeline(columns, LogisticRegression()).fit(table, labels)
    onnx.save(to_onnx(model, table[:1]), path)
    table.loc[3, "city"] = "a city that training never saw"
    return [{name: table[[name]][:rows].to_numpy() for name in table} for rows in (50, 1)]


def forest(path: Path) -> list[Tensors]:
    rows, labels = _digits()
    model = RandomForestClassifier(random_state=0).fit(rows[200:], labels[200:])
    return _save(to_onnx(model, rows[:1]), path, rows[:200])


def svm(path: Path) -> list[Tensors]:
    rows, labels = load_wine(return_X_y=True)
    rows = rows.astype(np.float32)
    model = make_pipeline(StandardScaler(), SVC()).fit(rows[::2], labels[::2])
    return _save(to_onnx(model, rows[:1]), path, rows[1::2])


def text(path: Path) -> list[Tensors]:
    topics = {
        "weather": ["rain", "Fog", "wind", "sunny", "cold", "storm"],
        "food": ["bread", "Soup", "salt", "baked", "cold", "dinner"],
        "travel": ["ferry", "Train", "ticket", "late", "storm", "harbour"],
    }
    random = np.random.default_rng(0)
    labels = random.choice(list(topics), 300)
    texts = np.array(
        [" ".join(random.choice([*topics[label], "the", "a", "was,"], 8)) for label in labels],
        object,
    )
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression())
    model.fit(texts[30:], labels[30:])
    exported = to_onnx(model, initial_types=[("text", StringTensorType([None, 1]))])
    return _save(exported, path, texts[:30, None])


def xgboost_classifier(path: Path) -> list[Tensors]:
    rows, labels = _digits()
    rows[::5, 20] = np.nan
    model = xgboost.XGBClassifier(n_jobs=1).fit(rows[200:], labels[200:])
    return _save(
        onnxmltools.convert_xgboost(model, initial_types=_row_type(rows)), path, rows[:200]
    )


def lightgbm_classifier(path: Path) -> list[Tensors]:
    rows, labels = _digits()
    rows[::5, 20] = np.nan
    model = lightgbm.LGBMClassifier(n_jobs=1, verbose=-1).fit(rows[200:], labels[200:])
    exported = onnxmltools.convert_lightgbm(model, initial_types=_row_type(rows))
    return _save(exported, path, rows[:200])


def _large_table() -> tuple[np.ndarray, np.ndarray]:
    rows, labels = make_classification(21000, 40, n_informative=25, flip_y=0.05, random_state=0)
    return rows.astype(np.float32), labels


def large_lightgbm(path: Path) -> list[Tensors]:
    """LightGBM's own file is kept, for the tree compilers."""
    rows, labels = _large_table()
    model = lightgbm.LGBMClassifier(n_estimators=500, learning_rate=0.05, n_jobs=1, verbose=-1)
    model.fit(rows[1000:], labels[1000:])
    (path.parent / "native").mkdir()
    model.booster_.save_model(path.parent / "native" / "lightgbm.txt")
    exported = onnxmltools.convert_lightgbm(model, initial_types=_row_type(rows), zipmap=False)
    return _save(exported, path, rows[:1000])


def large_boosting(path: Path) -> list[Tensors]:
    rows, labels = _large_table()
    model = xgboost.XGBClassifier(n_estimators=500, max_depth=6, learning_rate=0.05, n_jobs=1)
    model.fit(rows[1000:], labels[1000:])
    exported = onnxmltools.convert_xgboost(model, initial_types=_row_type(rows))
    return _save(exported, path, rows[:1000])
