"""Writes the native part of the wheel into build/wheel-files, and the wheel's platform tag.

The program and the Python module share one copy of each library. The module loads its libraries
into a process that may have other builds of them, such as PyTorch's protobuf, OpenVINO's TBB or an
older libstdc++. So those libraries get names of their own, and so do their symbols: otherwise a
library that was opened with RTLD_GLOBAL, or that has GNU-unique symbols, would replace parts of
them.
"""

import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

import package

MODULE = package.ROOT / "build" / "python" / "onnxd" / "_engine.abi3.so"
FOLDER = package.ROOT / "build" / "wheel-files"

# Exceptions and allocations pass between the module and nanobind-backend, which uses the system's
# C++ runtime. A process must have one unwinder, one list of exceptions in flight and one allocator,
# so these symbols keep their names, and the module finds the system's first.
SHARED_SYMBOLS = re.compile(
    r"^(_Unwind_|__cxa_(?!call_terminate)|__gxx_personality|_Z(nw|na|dl|da)|_ZSt9terminate|PyInit_)"
    r"|exception_ptr|current_exception|uncaught_exception"
)
SYSTEM_RUNTIME = ("libgcc_s.so.1", "libstdc++.so.6")


def defined_symbols(binaries: Iterable[Path]) -> set[tuple[str, str]]:
    """Each symbol's name and version, which may be empty."""
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", *binaries], text=True)
    # Type A is the name of a version.
    return set(re.findall(r"^[0-9a-f]+ [^A] ([^@\n]+)@*(.*)", listing, re.MULTILINE))


def patch(binaries: Iterable[Path], *options: str | Path) -> None:
    subprocess.run(["patchelf", *options, *binaries], check=True)


def rename_symbols(binaries: list[Path], names: set[str]) -> None:
    with tempfile.NamedTemporaryFile("w") as table:
        table.writelines(f"{name} {name}.onnxd\n" for name in names)
        table.flush()
        patch(binaries, "--rename-dynamic-symbols", table.name)


def rename_runtime_versions(binaries: list[Path], versions: set[str]) -> None:
    """Puts these versions of the bundled C++ runtime in lower case.

    Otherwise auditwheel takes one such as GLIBCXX_3.4.32 for a demand on the system's runtime. The
    names' stored hashes can stay, since the loader only compares them with each other.
    """
    runtime_version = re.compile(rb"\0(GLIBCXX|CXXABI|GCC)_[0-9.]+(?=\0)")

    def renamed(found: re.Match[bytes]) -> bytes:
        return found[0].lower() if found[0][1:].decode() in versions else found[0]

    for path in binaries:
        path.write_bytes(runtime_version.sub(renamed, path.read_bytes()))


def rename_libraries(binaries: list[Path], libraries: list[Path]) -> None:
    names = {path.name: path.name.replace(".so", "-onnxd.so", 1) for path in libraries}
    patch(binaries, *(word for pair in names.items() for word in ("--replace-needed", *pair)))
    for path in libraries:
        patch([path], "--set-soname", names[path.name])
        path.rename(path.with_name(names[path.name]))


def make_private(module: Path, native: Path) -> None:
    """Renames the module's libraries and their symbols, in every binary that uses them."""
    binaries = [module, *native.glob("bin/*"), *native.glob("lib/*")]
    loaded = package.loaded_libraries(MODULE)
    libraries = [path for path in native.glob("lib/*") if path.name in loaded]
    glibc = [path for name, path in loaded.items() if not (native / "lib" / name).exists()]

    symbols = defined_symbols([module, *libraries])
    shared = {(name, version) for name, version in symbols if SHARED_SYMBOLS.search(name)}
    shared |= defined_symbols(glibc)
    rename_symbols(binaries, {name for name, _ in symbols} - {name for name, _ in shared})
    rename_runtime_versions(binaries, {v for _, v in symbols} - {v for _, v in shared})
    rename_libraries(binaries, libraries)
    for name in SYSTEM_RUNTIME:
        patch([module], "--add-needed", name)


def platform_tag(binaries: Iterable[Path]) -> str:
    """The manylinux tag of the newest glibc whose symbols the binaries use."""
    listing = subprocess.check_output(["readelf", "--version-info", *binaries], text=True)
    minor = max(map(int, re.findall(r"Name: GLIBC_2\.(\d+)", listing)))
    return f"manylinux_2_{minor}_{platform.machine()}"


def add_nanobind_licence(licences: Path) -> None:
    packages = package.ENVIRONMENT.parent / "venv-test" / "lib"
    (texts,) = packages.glob("*/site-packages/nanobind-*.dist-info/licenses")
    shutil.copytree(texts, licences / "nanobind")
    with (licences / "README.txt").open("a") as index:
        index.write("\nThe Python module is compiled with nanobind: BSD-3-Clause.\n")


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    module, native = FOLDER / "onnxd" / MODULE.name, FOLDER / "onnxd" / "_native"
    package.write_folder(native, MODULE)
    package.copy_binary(MODULE, module, libraries="_native/lib")
    make_private(module, native)
    add_nanobind_licence(native / "licenses")
    tag = platform_tag([module, *native.glob("bin/*"), *native.glob("lib/*")])
    (FOLDER / "platform-tag").write_text(tag)


if __name__ == "__main__":
    main()
