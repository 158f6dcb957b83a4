"""Image models."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch
import torchvision
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_sample_images
from torch import nn

from tests.models.builders.pytorch import Adapter, export, free_batch, seed_like_trained
from tests.models.zoo import Tensors


def photos(count: int, size: int = 224, seed: int = 0) -> np.ndarray:
    """Normalized crops of scikit-learn's two sample photographs, with their colours shuffled."""
    random = np.random.default_rng(seed)
    sources = load_sample_images().images
    crops = []
    for index in range(count):
        source = sources[index % len(sources)]
        top, left = (random.integers(extent - size) for extent in source.shape[:2])
        crop = source[top : top + size, left : left + size, random.permutation(3)]
        crops.append(crop.transpose(2, 0, 1))
    return ((np.stack(crops) / 255 - 0.45) / 0.225).astype(np.float32)


def _classifier(
    module: nn.Module, path: Path, batches: tuple[int, ...], size: int = 224, **options: Any
) -> list[Tensors]:
    samples = [{"input": photos(batch, size, seed=batch)} for batch in batches]
    export(module, path, samples[-1], ["logits"], free_batch("input", "logits"), **options)
    return samples


def _seeded(module: nn.Module, size: int = 224) -> nn.Module:
    return seed_like_trained(module, torch.from_numpy(photos(8, size)))


def _labelled(module: nn.Module, head: nn.Linear, path: Path) -> list[Tensors]:
    """An older style of export, with BatchNorm left in the graph and class names as a constant."""
    _seeded(module)
    head.bias -= module(torch.from_numpy(photos(8))).mean(0)
    samples = _classifier(module, path, (1, 6), opset_version=11, do_constant_folding=False)
    winners = module(torch.from_numpy(samples[-1]["input"])).argmax(1)
    if len(winners.unique()) < 3:
        raise ValueError(f"the samples should give several labels, but give {winners}")

    model = onnx.load(path)
    names = np.array([f"class {index}" for index in range(head.out_features)], object)
    model.graph.node.extend(
        [
            helper.make_node("Constant", [], ["names"], value=numpy_helper.from_array(names)),
            helper.make_node("ArgMax", ["logits"], ["winner"], axis=1, keepdims=0),
            helper.make_node("Gather", ["names", "winner"], ["label"]),
        ]
    )
    model.graph.output.append(helper.make_tensor_value_info("label", TensorProto.STRING, ["batch"]))
    onnx.save(model, path)
    return samples


def pretrained(path: Path, name: str) -> list[Tensors]:
    return _classifier(timm.create_model(name, pretrained=True), path, (1, 8))


def seeded_timm(path: Path, name: str) -> list[Tensors]:
    module = timm.create_model(name)
    size = module.pretrained_cfg["input_size"][-1]
    return _classifier(_seeded(module, size), path, (1, 2), size)


def mobilenet(path: Path) -> list[Tensors]:
    return _classifier(_seeded(torchvision.models.mobilenet_v2()), path, (1, 4))


def labelled_mobilenet(path: Path) -> list[Tensors]:
    module = torchvision.models.mobilenet_v2()
    return _labelled(module, module.classifier[1], path)


def labelled_resnet(path: Path) -> list[Tensors]:
    module = timm.create_model("resnetv2_50", num_classes=0)
    head = nn.Linear(module.num_features, 1000)
    return _labelled(nn.Sequential(module, head), head, path)


def vgg(path: Path) -> list[Tensors]:
    return _classifier(_seeded(torchvision.models.vgg16()), path, (1, 2))


def tiny_yolo(path: Path) -> list[Tensors]:
    widths = [3, 16, 32, 64, 128, 256, 512, 1024, 1024]
    layers: list[nn.Module] = []
    for index, (before, after) in enumerate(zip(widths, widths[1:], strict=False)):
        layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after)]
        layers.append(nn.LeakyReLU(0.1))
        if index < 5:
            layers.append(nn.MaxPool2d(2))
        elif index == 5:
            layers += [nn.ReplicationPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, stride=1)]
    module = _seeded(nn.Sequential(*layers, nn.Conv2d(1024, 125, 1)))
    samples = [{"image": photos(batch, 416)} for batch in (1, 2)]
    axes = free_batch("image", "grid")
    export(module, path, samples[0], ["grid"], axes, opset_version=11, do_constant_folding=False)
    return samples


def dcgan(path: Path) -> list[Tensors]:
    def generate(parts: nn.ModuleList, noise: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return parts[1](torch.cat([noise, parts[0](label)], 1)[:, :, None, None])

    def sample(batch: int) -> Tensors:
        noise, label = torch.randn(batch, 100), torch.randint(10, (batch,))
        return {"noise": noise.numpy(), "label": label.numpy()}

    layers: list[nn.Module] = [nn.ConvTranspose2d(128, 512, 4, bias=False)]
    for before, after in [(512, 256), (256, 128), (128, 64), (64, 3)]:
        layers += [nn.BatchNorm2d(before), nn.ReLU()]
        layers.append(nn.ConvTranspose2d(before, after, 4, stride=2, padding=1, bias=False))
    parts = nn.ModuleList([nn.Embedding(10, 28), nn.Sequential(*layers, nn.Tanh())])
    module = seed_like_trained(Adapter(parts, generate), *map(torch.tensor, sample(16).values()))
    samples = [sample(1), sample(5)]
    export(module, path, samples[1], ["image"], free_batch("noise", "label", "image"))
    return samples


def vit(path: Path, exporter: str) -> list[Tensors]:
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    module = Adapter(model, lambda inner, pixels: inner(pixels).logits)
    return _classifier(module, path, (1, 2), exporter=exporter)


def detr(path: Path, exporter: str) -> list[Tensors]:
    from transformers import DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    module = Adapter(model, lambda inner, pixels: inner(pixels)[:2])
    samples = [
        {"pixel_values": photos(1, 416)},
        {"pixel_values": photos(2, 320)[:, :, :256].copy()},
    ]
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    export(module, path, samples[1], ["logits", "boxes"], axes, exporter)
    return samples
