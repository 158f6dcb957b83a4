"""When two results count as the same.

NaN and infinities must match exactly, and other numbers within a share of the largest output. Some
graphs amplify rounding beyond that, as when a value lies on a quantizer's tie. So before a
difference is reported, the graph is run on slightly perturbed data to measure how far rounding
alone can move each output.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from tests.differential.case import WEIGHT_PREFIX, Case, Feed, make_tensor
from tests.support import engine

Outputs = Sequence[np.ndarray]

# Each draw is tried with both signs, so one of the two moves a value across a nearby tie.
PERTURBATIONS = 8


class Tolerance:
    def __init__(self, case: Case) -> None:
        self._case = case
        declared = [*case.model.graph.input, *case.model.graph.output]
        types = {info.type.tensor_type.elem_type for info in declared}
        float16 = onnx.TensorProto.FLOAT16 in types
        self._share, self._noise = (1e-2, 2e-3) if float16 else (1e-4, 4e-6)

    def difference(self, actual: Outputs, wanted: Outputs, feed: Feed) -> str | None:
        """Describes the first difference that rounding does not explain."""
        spreads = None
        for index, (a, b) in enumerate(zip(actual, wanted, strict=True)):
            name = self._case.model.graph.output[index].name
            if a.shape != b.shape or a.dtype != b.dtype:
                return f"{name} is {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
            if a.tobytes() == b.tobytes():
                continue
            errors = _distance(a, b)
            allowed = 0.0
            if b.dtype.kind == "f":
                allowed = self._share * float(np.abs(b).max(initial=0.1, where=np.isfinite(b)))
            if errors.max() <= allowed:
                continue
            spreads = spreads or self._spreads(feed)
            wrong = errors > allowed + spreads[index]
            if wrong.any():
                at = np.unravel_index(np.argmax(np.where(wrong, errors, 0)), errors.shape)
                return (
                    f"{name}{list(map(int, at))} is {a[at]}, not {b[at]}"
                    f" ({wrong.sum()} of {wrong.size} elements differ)"
                )
        return None

    def _spreads(self, feed: Feed) -> list[np.ndarray]:
        """For each output element, the sum of its changes over all the perturbed runs."""
        base = engine.load(self._case.model, rewrites=False).run(feed)
        spreads = [np.zeros(output.shape) for output in base]
        for model, perturbed_feed in self._perturbed(feed):
            outputs = engine.load(model, rewrites=False).run(perturbed_feed)
            for spread, a, b in zip(spreads, outputs, base, strict=True):
                spread += _distance(a, b)
        return spreads

    def _perturbed(self, feed: Feed) -> Iterator[tuple[onnx.ModelProto, Feed]]:
        for trial in range(2 * PERTURBATIONS):
            numbers, noise = np.random.default_rng(trial // 2), self._noise * (-1) ** trial
            model = self._case.copy_of_model()
            for tensor in model.graph.initializer:
                if tensor.name.startswith(WEIGHT_PREFIX):
                    data = _perturb(numpy_helper.to_array(tensor), noise, numbers)
                    tensor.CopyFrom(make_tensor(tensor.name, data))
            yield model, {name: _perturb(data, noise, numbers) for name, data in feed.items()}


def _perturb(data: np.ndarray, noise: float, numbers: np.random.Generator) -> np.ndarray:
    if data.dtype.kind != "f":
        return data
    factors = 1 + noise * numbers.uniform(-1, 1, data.shape)
    # The largest fill values of masks absorb any score, so rounding cannot tell their keys apart.
    return np.asarray(data * np.where(np.abs(data) < 6e4, factors, 1), data.dtype)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """|a - b|, but 0 for equal infinities and for two NaNs, and infinite for one NaN."""
    with np.errstate(invalid="ignore"):
        distance = np.abs(np.subtract(a, b, dtype=np.float64))
    if np.isfinite(distance).all():
        return np.asarray(distance)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.where(np.isnan(distance), np.inf, distance))
