"""Where the `onnxd` program is."""

from pathlib import Path


def program_path() -> Path:
    """The program that came with this package or, in a checkout, the one that `make` built."""
    package = Path(__file__).resolve().parent
    bundled = package / "_native" / "bin" / "onnxd"
    built = package.parent.parent / "build" / "bin" / "onnxd"
    for program in (bundled, built):
        if program.is_file():
            return program
    raise FileNotFoundError(
        f"The onnxd program should be at {bundled}. Reinstall the package or, in a checkout, "
        "run `make`."
    )
