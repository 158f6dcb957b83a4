"""What is timed: a model of the catalog, and the inputs that it is called with."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.models.catalog import CATALOG, UNTUNED_ARCHITECTURES
from tests.models.zoo import Tensors


def changing_lengths(sample: Tensors) -> list[Tensors]:
    """The sample at every length from 8 to 256 tokens, shuffled."""
    lengths = np.random.default_rng(0).permutation(np.arange(8, 257))
    return [{k: np.resize(v, (1, length)) for k, v in sample.items()} for length in lengths]


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    model: str
    sample: int = 0
    # The ratio over the faster rival that the project aims for.
    goal: float = 1.1
    # Whether the rivals may compile for the sample's exact shapes.
    fixed_shapes: bool = True
    # Makes the inputs that the calls cycle through.
    calls: Callable[[Tensors], list[Tensors]] = lambda sample: [sample]


HEADLINE = [
    Row("vgg16", "VGG-16", "vgg16", goal=2.8),
    Row("resnet18", "ResNet-18", "resnet18", goal=2.0),
    Row("resnet50", "ResNet-50", "resnet50", goal=1.55),
    Row("resnet50-b8", "ResNet-50, batch 8", "resnet50", 1, 1.55),
    Row("mobilenetv2", "MobileNetV2", "mobilenetv2", goal=1.35),
    Row("minilm-16", "MiniLM-L6, 16 tokens", "minilm", 0, 1.65),
    Row("minilm-128", "MiniLM-L6, 128 tokens", "minilm", 1, 1.3),
    Row("vit-b", "ViT-B/16", "vit-b", goal=1.3),
    Row("whisper-encoder", "Whisper's encoder", "whisper-encoder", goal=1.3),
    Row("whisper-decoder", "Whisper's decoder", "whisper-decoder", goal=1.3),
    Row("distilgpt2", "distilgpt2, one step", "distilgpt2", goal=1.3, fixed_shapes=False),
    Row("resnet50-int8", "int8 ResNet-50", "resnet50-int8", goal=1.25),
    Row("mobilenetv2-int8", "int8 MobileNetV2", "mobilenetv2-int8"),
    Row("gbdt-1000", "500 trees, 1,000 rows", "gbdt-500", 0, 2.0),
]
UNTUNED = [Row(name, name, name) for name in UNTUNED_ARCHITECTURES]
OTHERS = [
    Row("minilm-varied", "minilm, changing length", "minilm", 1, 1.1, False, changing_lengths),
    Row("gbdt-1", "gbdt-500, one row", "gbdt-500", 1),
    *(
        Row(name, name, name)
        for name in CATALOG
        if all(r.model != name for r in HEADLINE + UNTUNED)
    ),
]
TREES = [
    Row("lightgbm-1000", "LightGBM's 500 trees, 1,000 rows", "lightgbm-500", 0, 1.0),
    Row("lightgbm-1", "LightGBM's 500 trees, one row", "lightgbm-500", 1, 1.0),
]
MOBILE = [Row("mobilenetv2", "MobileNetV2", "mobilenetv2", goal=1.0)]

SUITES = {
    "headline": HEADLINE,
    "untuned": UNTUNED,
    "others": OTHERS,
    "trees": TREES,
    "mobile": MOBILE,
}
# The suites whose rivals are not ONNX Runtime and OpenVINO.
SPECIAL_RIVALS = {"trees": ["tl2cgen", "lleaves"], "mobile": ["ncnn", "MNN"]}
