"""ONNX's backend cases, in the engine."""

import numpy as np
import pytest

from tests.conformance.backend_cases import CASES, DISPUTED, NOT_PASSING, REFUSED, ROUNDED
from tests.support import engine


@pytest.mark.parametrize("case", [c for c in CASES if c.name not in REFUSED], ids=lambda c: c.name)
def test_case_passes(case):
    model = engine.load(case.path)
    data_sets = case.expectations()
    assert data_sets
    for inputs, expected in data_sets:
        case.assert_matches(model.run(inputs), expected)


@pytest.mark.parametrize("case", [c for c in CASES if c.name in REFUSED], ids=lambda c: c.name)
def test_listed_exception_is_still_refused(case):
    with pytest.raises((engine.Refused, engine.RunError)) as refusal:
        engine.load(case.path).run(case.data_sets()[0][0])
    assert REFUSED[case.name].lower() in str(refusal.value).lower()


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.name in ROUNDED | DISPUTED], ids=lambda c: c.name
)
def test_listed_exception_still_differs(case):
    ((inputs, expected),) = case.data_sets()
    assert not np.allclose(engine.load(case.path).run(inputs), expected, rtol=1e-3, atol=1e-7)


def test_every_listed_exception_is_a_case():
    assert NOT_PASSING - {case.name for case in CASES} == set()


def test_exceptions_are_few():
    node = [case for case in CASES if case.suite == "node"]
    passing = [case for case in node if case.name not in NOT_PASSING]
    assert len(node) == 2228 and len(passing) >= 2204
    assert sum(case.fits_protocol for case in node) == 2035
    assert sum(case.fits_protocol for case in passing) >= 2011
    assert sum(not name.startswith("node/") for name in NOT_PASSING) <= 2
