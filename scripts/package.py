"""Makes a relocatable folder and archive of build/bin/onnxd, its libraries and their licences.

It runs in the build environment, whose package records say which package each library is from.
Only the C library is left for the target machine to supply.
"""

import json
import platform
import re
import shutil
import struct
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


def loaded_libraries(*binaries: Path) -> dict[str, Path]:
    """The libraries that these binaries load, by the name that they ask for."""
    listing = subprocess.check_output(["ldd", *binaries], text=True)
    return {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (/.*) \(", listing)}


def bundled_libraries(*modules: Path) -> dict[str, Path]:
    """The environment's libraries that the program and these modules need."""
    deferred = [Path(line) for line in DEFERRED_LIBRARIES.read_text().splitlines()]
    found = loaded_libraries(PROGRAM, *modules, *deferred)
    found |= {path.name: path.resolve() for path in deferred}
    return {name: path for name, path in found.items() if path.is_relative_to(ENVIRONMENT)}


def copy_binary(source: Path, target: Path, libraries: str = "../lib") -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["strip", "--strip-unneeded", "-o", target, source], check=True)
    subprocess.run(
        ["patchelf", "--force-rpath", "--set-rpath", f"$ORIGIN/{libraries}", target], check=True
    )


def allow_baseline_cpus(program: Path) -> None:
    """Clears the program's claim to need x86-64-v2, which glibc would enforce.

    The claim comes from the sysroot's start-up code, which has only baseline instructions.
    """
    isa_needed, baseline, v2 = 0xC0008002, 1, 2  # From the x86-64 psABI's program properties.
    with program.open("r+b") as file:
        offset = file.read(4096).find(struct.pack("<III", isa_needed, 4, baseline | v2))
        if offset >= 0:
            file.seek(offset)
            file.write(struct.pack("<III", isa_needed, 4, baseline))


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


def write_licences(folder: Path, libraries: list[Path]) -> None:
    names = {str(path.relative_to(ENVIRONMENT)) for path in libraries}
    index = ["onnxd is under the Apache License 2.0; see ../LICENSE. It comes with:\n"]
    for record in sorted((ENVIRONMENT / "conda-meta").glob("*.json")):
        package = json.loads(record.read_text())
        if package["name"] == "libonnx":  # Left by an earlier release's environment.
            continue
        if package["name"] in COMPILED_IN or names.intersection(package["files"]):
            copy_licences(package, folder / "licenses" / package["name"])
            index.append(f"{package['name']} {package['version']}: {package['license']}")
    # ONNX is built from source, so conda has no record of it.
    shutil.copytree(ENVIRONMENT / "share" / "licenses" / "onnx", folder / "licenses" / "libonnx")
    index.append("libonnx: Apache-2.0")
    codebooks = (ROOT / "engine" / "ops" / "quantized" / "gguf_codebooks.h").read_text()
    (folder / "licenses" / "ggml.txt").write_text(codebooks.partition("#pragma")[0])
    index.append("ggml's IQ codebooks: MIT")
    index.append(
        '\nThe demo model was trained on "Optical Recognition of Handwritten Digits" by\n'
        "E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0)."
    )
    (folder / "licenses" / "README.txt").write_text("\n".join(index) + "\n")
    shutil.copy(ROOT / "LICENSE", folder)


def write_folder(folder: Path, *modules: Path) -> None:
    """Fills `folder` with bin, lib, licenses and share. It includes the libraries of `modules`."""
    libraries = bundled_libraries(*modules)
    copy_binary(PROGRAM, folder / "bin" / "onnxd")
    allow_baseline_cpus(folder / "bin" / "onnxd")
    for name, path in libraries.items():
        copy_binary(path, folder / "lib" / name)
    write_licences(folder, [*libraries.values(), AUTHORITIES])
    (folder / "share").mkdir()
    for example in ("onnxd.toml", "demo/digits.onnx", "demo/seven.npy"):
        shutil.copy(ROOT / "config" / example, folder / "share")
    shutil.copy(AUTHORITIES, folder / "share")


def main() -> None:
    shutil.rmtree(FOLDER.parent, ignore_errors=True)
    write_folder(FOLDER)
    version = subprocess.check_output([FOLDER / "bin" / "onnxd", "--version"], text=True).split()[
        -1
    ]
    archive = FOLDER.parent / f"onnxd-{version}-linux-{platform.machine()}.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
        tar.add(FOLDER, FOLDER.name)
    print(f"Wrote {archive.relative_to(ROOT)} ({archive.stat().st_size / 1e6:.0f} MB)")


if __name__ == "__main__":
    main()
