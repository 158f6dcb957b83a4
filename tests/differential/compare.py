"""Runs one case in every way that must give the same results."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tests.differential import onnx_runtime
from tests.differential.case import Case, Feed
from tests.differential.tolerance import Outputs, Tolerance
from tests.support import engine

REWRITES = "with rewrites against without"
ONNX_RUNTIME = "without rewrites against ONNX Runtime"
BATCHING = "one sample at a time against the batch"
PACKING = "all runs packed together against one at a time"


@dataclass
class Failure:
    comparison: str
    detail: str
    # Whether the engine gave an error, rather than a different result.
    refused: bool

    def __str__(self) -> str:
        return f"{self.comparison}: {self.detail}"


@dataclass
class Coverage:
    """What the comparisons have exercised, so that a run which checks nothing is noticed."""

    counts: Counter[str] = field(default_factory=Counter)
    # The number of graphs in which each rewrite rule was applied.
    rules: Counter[str] = field(default_factory=Counter)


def _run(model: engine.Model, feed: Feed) -> Outputs | str:
    """The outputs, or the error."""
    if model.report.verdict == "rejected":
        return model.report.text
    try:
        return model.run(feed)
    except engine.RunError as error:
        return str(error)


def _run_samples_alone(model: engine.Model, feed: Feed, batch_size: int) -> Outputs | str:
    results = []
    for i in range(batch_size):
        outputs = _run(model, {name: data[i : i + 1] for name, data in feed.items()})
        if isinstance(outputs, str):
            return outputs
        results.append(outputs)
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def _batch_size(model: engine.Model, feed: Feed) -> int:
    """0 unless the server could have formed this run by batching requests."""
    required = {spec.name for spec in model.report.inputs if not spec.has_default}
    if not model.report.rows_independent or set(feed) != required:
        return 0
    sizes = {len(data) for data in feed.values()}
    return sizes.pop() if len(sizes) == 1 else 0


def _compare_packed(
    model: engine.Model, answered: list[tuple[Feed, Outputs]], tolerance: Tolerance
) -> Failure | None:
    try:
        together = model.run_together([feed for feed, _ in answered])
    except engine.RunError as error:
        return Failure(PACKING, str(error), True)
    for (feed, alone), packed in zip(answered, together, strict=True):
        if detail := tolerance.difference(packed, alone, feed):
            return Failure(PACKING, detail, False)
    return None


def compare(case: Case, coverage: Coverage | None = None) -> Failure | None:
    """The first disagreement. A run may fail only if it also fails in the runtime it is held to."""
    counts = coverage.counts if coverage else Counter[str]()
    serialized = case.model.SerializeToString()
    plain = engine.Model(serialized, case.threads, False, {})
    optimized = engine.Model(serialized, case.threads, True, {})
    references = onnx_runtime.run_all(serialized, case.runs)
    tolerance = Tolerance(case)

    def difference(actual: Outputs | str, wanted: Outputs, feed: Feed) -> str | None:
        return actual if isinstance(actual, str) else tolerance.difference(actual, wanted, feed)

    answered: list[tuple[Feed, Outputs]] = []
    # The first run comes again at the end, where it reuses its plan and finds its arena dirty.
    for index in (*range(len(case.runs)), 0):
        feed, reference = case.runs[index], references[index]
        wanted, actual = _run(plain, feed), _run(optimized, feed)
        counts["runs"] += 1
        if reference is not None:
            detail = difference(wanted, reference, feed)
            if detail is None:
                counts[ONNX_RUNTIME] += 1
            elif isinstance(wanted, str) or not onnx_runtime.is_unreliable(case, feed):
                return Failure(ONNX_RUNTIME, f"run {index}: {detail}", isinstance(wanted, str))
        if isinstance(wanted, str):
            continue
        counts[REWRITES] += 1
        if detail := difference(actual, wanted, feed):
            return Failure(REWRITES, f"run {index}: {detail}", isinstance(actual, str))
        assert not isinstance(actual, str)
        answered.append((feed, actual))
        if (batch_size := _batch_size(optimized, feed)) > 1:
            counts[BATCHING] += 1
            alone = _run_samples_alone(optimized, feed, batch_size)
            if detail := difference(alone, actual, feed):
                return Failure(BATCHING, f"run {index}: {detail}", isinstance(alone, str))

    if optimized.report.packs_tokens and len(answered) > 1:
        counts[PACKING] += 1
        if failure := _compare_packed(optimized, answered, tolerance):
            return failure
    if coverage and not isinstance(actual, str):
        coverage.rules.update({rule for step in optimized.profile(feed) for rule in step.rewrites})
    return None
