import pytest

from scripts.layering import violations


@pytest.mark.parametrize(
    ("path", "included"),
    [
        ("engine/ops/conv/conv_ops.cc", "engine/kernels/gemm/gemm.h"),
        ("engine/ops/ml/trees.cc", "engine/ops/registry.h"),
        ("engine/model.cc", "engine/import/import.h"),
        ("engine/import/tensor.cc", "onnx/onnx_pb.h"),
        ("server/store/store.cc", "engine/model.h"),
        ("tests/engine/ops/conv_test.cc", "server/api/infer.h"),
    ],
)
def test_downward_include_is_allowed(path, included):
    assert violations(path, f'#include "{included}"\n') == []


@pytest.mark.parametrize(
    ("path", "included"),
    [
        ("engine/kernels/gemm/gemm.cc", "engine/ops/conv.h"),
        ("engine/runtime/plan.cc", "engine/model.h"),
        ("engine/model.cc", "server/metrics/metrics.h"),
        ("server/http/routes/routes.cc", "server/grpc/service.h"),
        ("engine/ops/conv/conv_ops.cc", "onnx/onnx_pb.h"),
        ("server/api/infer.cc", "grpcpp/grpcpp.h"),
    ],
)
def test_upward_sideways_or_confined_include_is_named(path, included):
    (problem,) = violations(path, f"#include <vector>\n#include <{included}>\n")
    assert path in problem and included in problem
