"""A fresh virtual environment, from which the checkout and the build environment are hidden."""

import os
import shutil
from pathlib import Path

from tests.deploy.tools import DEMO, ROOT, hiding, run

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxd"
TOOLS = CACHE / "venv-wheel" / "bin"
BROKEN = ROOT / "tests" / "cases" / "three_independent_faults" / "model.onnx"


class Installation:
    def __init__(self, folder: Path, base_python: Path, *venv_options: str) -> None:
        self.folder = folder
        self.python = folder / "a venv" / "bin" / "python"
        self.command = self.python.with_name("onnxd")
        self.launcher = hiding(ROOT, CACHE / "env", CACHE / "venv-test")
        run(base_python, "-m", "venv", "--without-pip", *venv_options, folder / "a venv")
        script = Path(__file__).with_name("as_a_user.py")
        for file in (script, DEMO / "digits.onnx", DEMO / "seven.npy"):
            shutil.copy(file, folder)
        shutil.copy(BROKEN, folder / "broken.onnx")
        path = [
            entry for entry in os.environ["PATH"].split(":") if not entry.startswith(str(CACHE))
        ]
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith("ONNXD_")}
        self.variables |= {"PATH": ":".join(path), "ORT_DISABLE_TELEMETRY": "1"}

    def install(self, *arguments: str | Path) -> None:
        pip = (TOOLS / "python", "-m", "pip", "--python", self.python)
        run(*pip, "install", "--no-compile", *arguments, cwd=self.folder, env=self.variables)

    def run(self, *command: str | Path, **variables: str) -> str:
        return run(*self.launcher, *command, cwd=self.folder, env=self.variables | variables)
