"""ONNX's backend cases whose types the protocol can carry, through upload and infer."""

import pytest
from tritonclient.utils import InferenceServerException

from tests.conformance.backend_cases import CASES, REFUSED
from tests.support.server import Server

SERVED = [case for case in CASES if case.fits_protocol]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.mark.parametrize("case", [c for c in SERVED if c.name not in REFUSED], ids=lambda c: c.name)
def test_case_passes(server, case):
    server.add("case", case.path.read_bytes())
    try:
        for inputs, expected in case.expectations():
            outputs = server.infer("case", inputs)
            actual = [outputs[value.name] for value in case.graph.output]
            case.assert_matches(actual, expected)
    finally:
        server.delete("case")


@pytest.mark.parametrize("case", [c for c in SERVED if c.name in REFUSED], ids=lambda c: c.name)
def test_listed_exception_is_still_refused(server, case):
    report = server.upload("refused", case.path.read_bytes()).report
    refusal = str(report.findings)
    if report.verdict != "rejected":  # Dropout and ImageDecoder learn the cause from an input.
        with pytest.raises(InferenceServerException) as error:
            server.infer("refused", case.data_sets()[0][0])
        refusal = str(error.value)
    assert REFUSED[case.name].lower() in refusal.lower()
