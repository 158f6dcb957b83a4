"""What transformers' and timm's own processors make of some files. It runs in the models' venv.

Usage: python -m tests.models.image_oracle FOLDER. It reads the folder's *.image files, and writes
cases.json, with a digest of each result: the pixels must agree to the bit.
"""

import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

REPOSITORIES = ["microsoft/resnet-50", "google/vit-base-patch16-224", "facebook/detr-resnet-50"]
TIMM_REPOSITORY = "timm/resnet18.a1_in1k"
CLASSES = """Beit Bit CLIP ConvNext DeiT Detr EfficientNet Levit MobileNetV1 MobileNetV2 MobileViT
    PoolFormer Segformer Siglip ViT Yolos""".split()  # noqa: SIM905
MODEL_TYPES = """beit bit clip convnext convnextv2 cvt data2vec-vision deit detr dinat dinov2
    efficientnet focalnet hiera ijepa levit mobilenet_v1 mobilenet_v2 mobilevit mobilevitv2
    poolformer regnet resnet segformer siglip swiftformer swin swinv2 table-transformer vit vit_mae
    vit_msn yolos""".split()  # noqa: SIM905

# Each is tried with every class. Where transformers raises an error, so must onnxd.
SETTINGS: list[dict[str, Any]] = [
    {},
    {"size": 70, "crop_size": 61},
    {"size": 70, "max_size": 90, "crop_pct": 0.8, "resample": 1, "use_square_size": True},
    {"size": 70, "default_to_square": False, "do_center_crop": True, "crop_size": [75, 50]},
    {"size": 70, "default_to_square": True, "do_center_crop": False},
    {"size": [50, 70], "do_flip_channel_order": False, "include_top": False},
    {"size": {"height": 64, "width": 64}, "rescale_offset": True, "rescale_factor": 1 / 127.5},
    {"size": {"shortest_edge": 65}, "image_mean": 0.3, "image_std": [0.2, 0.3, 0.4]},
    {"size": {"shortest_edge": 65, "longest_edge": 99}, "do_rescale": False},
    {"size": {"max_height": 65, "max_width": 99}, "do_normalize": False},
    {"size": 400, "do_normalize": None, "do_center_crop": None, "crop_pct": None},
    {"do_resize": False},
]
TIMM_SETTINGS: list[dict[str, Any]] = [
    {"input_size": size, "crop_mode": mode, "crop_pct": fraction, "interpolation": interpolation}
    for size in ([3, 64, 64], [3, 49, 80])
    for mode in ("center", "squash", "border")
    for fraction, interpolation in [(0.9, "bilinear"), (1.0, "lanczos"), (1.15, "nearest")]
]

# The configuration, the model type, and the processor.
Case = tuple[dict[str, Any], str, Callable[[Any], Any]]


def digest(pixels: np.ndarray) -> str:
    """Equal for equal values, even if one is -0 or an integer."""
    values = np.ascontiguousarray(pixels, np.float32) + np.float32(0)
    return f"{values.shape} {hashlib.sha1(values.tobytes()).hexdigest()}"


def _cases() -> Iterator[Case]:
    import timm.data
    import transformers
    from huggingface_hub import hf_hub_download
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    def download(repository: str, name: str) -> Any:
        return json.loads(Path(hf_hub_download(repository, name)).read_text())

    def of_class(name: str, config: dict[str, Any]) -> Callable[[Any], Any]:
        return lambda image: getattr(transformers, name).from_dict(config)(image).pixel_values[0]

    for repository in REPOSITORIES:
        processor = transformers.AutoImageProcessor.from_pretrained(repository, backend="pil")
        yield (
            download(repository, "preprocessor_config.json"),
            download(repository, "config.json")["model_type"],
            lambda image, run=processor: run(image).pixel_values[0],  # type: ignore[misc]
        )
    for name in CLASSES:
        for settings in SETTINGS:
            config = settings | {"image_processor_type": f"{name}ImageProcessor"}
            yield config, "", of_class(f"{name}ImageProcessorPil", config)
    for model_type in MODEL_TYPES:
        name = IMAGE_PROCESSOR_MAPPING_NAMES[model_type]["pil"]
        yield {"size": 48}, model_type, of_class(name, {"size": 48})
    for config in [download(TIMM_REPOSITORY, "config.json")["pretrained_cfg"], *TIMM_SETTINGS]:
        resolved = timm.data.resolve_data_config(pretrained_cfg=config)
        yield config, "timm", timm.data.create_transform(**resolved)


def main(folder: Path) -> None:
    from transformers.image_utils import load_image

    files = {path.name: load_image(str(path)) for path in sorted(folder.glob("*.image"))}
    cases = []
    for config, model_type, processor in _cases():
        digests: dict[str, str | None] = {}
        for name, image in files.items():
            try:
                digests[name] = digest(np.asarray(processor(image)))
            # Some classes fail with AttributeError while they word their ValueError.
            except (ValueError, AttributeError):
                digests[name] = None
        cases.append({"config": config, "model_type": model_type, "digests": digests})
    (folder / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
