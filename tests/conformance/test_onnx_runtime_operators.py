import pytest

from tests.conformance import onnx_runtime_operators as operators


@pytest.mark.parametrize("domain", ["com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc"])
def test_each_operator_runs_or_is_refused_with_a_reason(domain):
    assert operators.names(domain)
    unexplained = [
        name for name in operators.unsupported(domain) if not operators.reason(domain, name)
    ]
    assert unexplained == [], "implement these, or add them to left_out_operators.cc"


@pytest.mark.parametrize(
    ("domain", "name", "advice"),
    [
        ("com.microsoft.nchwc", "Conv", "ORT_ENABLE_EXTENDED"),
        ("com.microsoft", "BeamSearch", "Export the encoder and the decoder"),
        ("com.microsoft", "GroupNorm", "CPU provider"),
        ("", "EfficientNMS_TRT", "TensorRT"),
    ],
)
def test_the_finding_says_how_to_export_without_the_operator(domain, name, advice):
    assert advice in operators.reason(domain, name)


def test_a_misspelt_operator_is_given_no_reason():
    assert operators.reason("com.microsoft", "Beam") is None
