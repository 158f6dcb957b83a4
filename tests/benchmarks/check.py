"""Times `onnxd check`, from starting the program to its exit, beside ONNX's own checker."""

import statistics
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

from tests.models import zoo
from tests.support.server import ONNXD

CHECKER = "import onnx, sys; onnx.checker.check_model(sys.argv[1], full_check=True)"
DEMO = Path(__file__).parents[2] / "config" / "demo" / "digits.onnx"


def main() -> None:
    print("| Model | onnxd check, s | onnx.checker, s |\n|---|--:|--:|")
    for title, path in [("The demo, 20 kB", DEMO), ("VGG-16, 553 MB", zoo.model_path("vgg16"))]:
        commands = [[str(ONNXD), "check", str(path)], [sys.executable, "-c", CHECKER, str(path)]]
        runs = [partial(subprocess.check_output, command) for command in commands]
        rounds = [[timeit.timeit(run, number=1) for run in runs] for _ in range(5)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {title} | {ours:.3f} | {theirs:.3f} |")


if __name__ == "__main__":
    main()
