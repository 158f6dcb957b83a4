"""The build backend that pip calls: `make` compiles, and scikit-build-core writes the archives.

The compiler and the libraries are not on PyPI, so the build is the usual one, which installs them
into the cache folder. In a checkout that has been built, nothing is compiled again.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    if sys.platform != "linux" or not shutil.which("make"):
        sys.exit("onnxd builds on Linux, and needs `make` on PATH.")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys.exit("onnxd does not support free-threaded Python. Use a build that has the GIL.")
    # pip isolates this interpreter through these variables, which would break the build's own.
    isolation = ("PYTHONPATH", "PIP_BUILD_TRACKER")
    variables = {name: value for name, value in os.environ.items() if name not in isolation}
    if subprocess.run(["make", "wheel-files"], env=variables).returncode != 0:
        sys.exit("onnxd did not build. The cause is in the output of `make`, above.")
    tag = "cp310-abi3-" + Path("build/wheel-files/platform-tag").read_text()
    # The tag was not known when `metadata_directory` was written, so the metadata is written anew.
    return str(build.build_wheel(wheel_directory, {"wheel.tags": tag, **(config_settings or {})}))
