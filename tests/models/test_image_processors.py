"""Prepared images, against transformers' and timm's own processors."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

from tests.models.image_oracle import digest
from tests.models.zoo import MODELS_PYTHON
from tests.support import images
from tests.support.images import picture, save

pytestmark = pytest.mark.slow


def test_pixels_are_identical(tmp_path):
    photo = Image.fromarray(load_sample_image("china.jpg"))
    files = {
        "photo.image": save(photo, "JPEG"),
        "turned.image": save(photo.crop((0, 0, 501, 203)), "JPEG", 6),
        "small.image": save(picture(37, 29, "RGBA"), "PNG"),
        "square.image": save(picture(65, 65), "WEBP", 3),
    }
    for name, file in files.items():
        (tmp_path / name).write_bytes(file)
    oracle = [MODELS_PYTHON, "-m", "tests.models.image_oracle"]
    # The models' venv has an earlier Pillow, which orders the passes of a resize differently.
    (tmp_path / "PIL").symlink_to(Path(Image.__file__).parent)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([*oracle, tmp_path], check=True, cwd=Path(__file__).parents[2], env=environment)

    compared, different = 0, []
    for case in json.loads((tmp_path / "cases.json").read_text()):
        for name, wanted in case["digests"].items():
            try:
                prepared = images.prepare(
                    files[name], case["config"], model_type=case["model_type"]
                )
                actual = digest(prepared.pixels[0])
            except images.ImageError:
                actual = None
            compared += wanted is not None
            if actual != wanted:
                different.append(f"{case['model_type']} {case['config']} {name}: {actual} {wanted}")
    print(f"{compared} images compared")
    assert not different, "\n".join(different)
    assert compared > 900
