"""Makes a relocatable folder and archive of build/bin/onnxd, its libraries and their licences.

It runs in the build environment, whose package records say which package each library is from.
Only the C library is left for the target machine to supply.
"""

import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = Path(sys.prefix).resolve()
PROGRAM = ROOT / "build" / "bin" / "onnxd"
# The libraries that the program opens by name, at their first use.
DEFERRED_LIBRARIES = ROOT / "build" / "generated" / "deferred_libraries.txt"
FOLDER = ROOT / "build" / "package" / "onnxd"
# Packages whose code is compiled into the program, so that no library file need show them.
COMPILED_IN = {"cli11", "indicators", "libboost-headers", "libhwy", "fmt", "spdlog"}
# `onnxd pull` trusts these authorities on a machine that has none of its own.
AUTHORITIES = ENVIRONMENT / "ssl" / "cacert.pem"


def bundled_libraries() -> dict[str, Path]:
    """The environment's libraries that the program loads, by the name that it asks for."""
    deferred = [Path(line) for line in DEFERRED_LIBRARIES.read_text().splitlines()]
    listing = subprocess.check_output(["ldd", PROGRAM, *deferred], text=True)
    found = {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (/.*) \(", listing)}
    found |= {path.name: path.resolve() for path in deferred}
    return {name: path for name, path in found.items() if path.is_relative_to(ENVIRONMENT)}


def copy_binary(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["strip", "--strip-unneeded", "-o", target, source], check=True)
    subprocess.run(
        ["patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", target], check=True
    )


def copy_licences(package: dict[str, Any], target: Path) -> None:
    shipped = Path(package["extracted_package_dir"]) / "info" / "licenses"
    texts = [ENVIRONMENT / name for name in package["files"] if name.startswith("share/licenses/")]
    if shipped.is_dir():
        shutil.copytree(shipped, target)
    elif texts:
        target.mkdir(parents=True)
        for text in texts:
            shutil.copy(text, target)
    else:
        sys.exit(f"The licence of {package['name']} should be in {shipped}. Reinstall the package.")


def write_licences(libraries: list[Path]) -> None:
    names = {str(path.relative_to(ENVIRONMENT)) for path in libraries}
    index = ["onnxd is under the Apache License 2.0; see ../LICENSE. It comes with:\n"]
    for record in sorted((ENVIRONMENT / "conda-meta").glob("*.json")):
        package = json.loads(record.read_text())
        if package["name"] == "libonnx":  # Left by an earlier release's environment.
            continue
        if package["name"] in COMPILED_IN or names.intersection(package["files"]):
            copy_licences(package, FOLDER / "licenses" / package["name"])
            index.append(f"{package['name']} {package['version']}: {package['license']}")
    # ONNX is built from source, so conda has no record of it.
    shutil.copytree(ENVIRONMENT / "share" / "licenses" / "onnx", FOLDER / "licenses" / "libonnx")
    index.append("libonnx: Apache-2.0")
    codebooks = (ROOT / "engine" / "ops" / "quantized" / "gguf_codebooks.h").read_text()
    (FOLDER / "licenses" / "ggml.txt").write_text(codebooks.partition("#pragma")[0])
    index.append("ggml's IQ codebooks: MIT")
    index.append(
        '\nThe demo model was trained on "Optical Recognition of Handwritten Digits" by\n'
        "E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0)."
    )
    (FOLDER / "licenses" / "README.txt").write_text("\n".join(index) + "\n")
    shutil.copy(ROOT / "LICENSE", FOLDER)


def main() -> None:
    shutil.rmtree(FOLDER.parent, ignore_errors=True)
    libraries = bundled_libraries()
    copy_binary(PROGRAM, FOLDER / "bin" / "onnxd")
    for name, path in libraries.items():
        copy_binary(path, FOLDER / "lib" / name)
    write_licences([*libraries.values(), AUTHORITIES])
    (FOLDER / "share").mkdir()
    for example in ("onnxd.toml", "demo/digits.onnx", "demo/seven.npy"):
        shutil.copy(ROOT / "config" / example, FOLDER / "share")
    shutil.copy(AUTHORITIES, FOLDER / "share")

    version = subprocess.check_output([FOLDER / "bin" / "onnxd", "--version"], text=True).split()[
        -1
    ]
    archive = FOLDER.parent / f"onnxd-{version}-linux-{platform.machine()}.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
        tar.add(FOLDER, FOLDER.name)
    print(f"Wrote {archive.relative_to(ROOT)} ({archive.stat().st_size / 1e6:.0f} MB)")


if __name__ == "__main__":
    main()
