"""Other models of the catalog, after ONNX Runtime's quantizer, optimizer or float16 converter."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnxruntime import quantization

from tests.models import zoo
from tests.models.zoo import Tensors


def _samples_of(source: str) -> list[Tensors]:
    if zoo.ensure([source]):
        raise RuntimeError(f"could not build {source}")
    return [inputs for inputs, _ in zoo.data_sets(source)]


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, samples: Iterator[Tensors]) -> None:
        self.samples = samples

    def get_next(self) -> Tensors | None:
        return next(self.samples, None)


def dynamic(path: Path, source: str) -> list[Tensors]:
    samples = _samples_of(source)
    quantization.quantize_dynamic(zoo.model_path(source), path)
    return samples


def static(path: Path, source: str, form: str) -> list[Tensors]:
    samples = _samples_of(source)
    quantization.quantize_static(
        zoo.model_path(source),
        path,
        _Calibration(iter(samples)),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
    )
    return samples


def fused(path: Path, source: str) -> list[Tensors]:
    from onnxruntime.transformers.optimizer import optimize_model

    samples = _samples_of(source)
    optimize_model(str(zoo.model_path(source)), "bert").save_model_to_file(str(path))
    return samples


def float16(path: Path, source: str, io_types: str) -> list[Tensors]:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    samples = _samples_of(source)
    model = onnx.load(zoo.model_path(source))
    onnx.save(convert_float_to_float16(model, keep_io_types=io_types == "keep"), path)
    return samples
