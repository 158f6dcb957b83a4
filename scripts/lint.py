#!/usr/bin/env python3
"""Checks the given files, or all: clang-format, clang-tidy, locks, layering, ruff and mypy.

clang-tidy needs a configured build/. A file that passed it is not checked again until the file,
a project header that it includes, its flags or the tools change.
"""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import layering

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxd"
NATIVE_TOOLS = CACHE / "env" / "bin"
PYTHON_TOOLS = CACHE / "venv-test" / "bin"
PASSED = CACHE / "clang-tidy"


def run(*command: str | Path) -> bool:
    """Runs a check from the project's root, and shows its output only if it fails."""
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
    return result.returncode == 0


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True)


def project_files() -> list[str]:
    listed = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard")
    return [path for path in listed.splitlines() if (ROOT / path).is_file()]


@functools.cache
def direct_includes(path: Path) -> list[Path]:
    """The project's files that `path` includes. Generated headers stand for the protos."""
    found: list[Path] = []
    for name in layering.INCLUDE.findall(path.read_text()):
        if name.endswith(".pb.h"):
            found += (ROOT / "proto").rglob("*.proto")
        found += [folder / name for folder in (ROOT, path.parent) if (folder / name).is_file()]
    return found


def tidy_key(source: Path, flags: list[str]) -> str:
    inputs = {source, ROOT / ".clang-tidy", ROOT / "environment.yml"}
    pending = [source]
    while pending:
        new = set(direct_includes(pending.pop())) - inputs
        inputs |= new
        pending += new
    digest = hashlib.sha256(" ".join(flags).replace(str(ROOT), "").encode())
    for path in sorted(inputs):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def generate_headers() -> bool:
    ninja = (NATIVE_TOOLS / "ninja", "-C", "build")
    targets = [line.split(":")[0] for line in output_of(*ninja, "-t", "targets", "all").split("\n")]
    return run(*ninja, "build.ninja", *(name for name in targets if name.endswith(".pb.h")))


def precompiled_header(flags: list[str]) -> str | None:
    return flags[flags.index("-include") + 1] if "-include" in flags else None


def for_clang(flags: list[str]) -> list[str]:
    """The flags of a GCC command, less its compiler, files, precompiled header and -O."""
    kept, rest = [], iter(flags[1:])
    for flag in rest:
        if flag in ("-include", "-o", "-c", "-x"):
            next(rest)
        elif not flag.startswith("-O"):
            kept.append(flag)
    # Only Clang checks lock annotations; other warnings are GCC's to give. One SIMD target shows
    # all of the source.
    warnings = ["-Wno-everything", "-Wthread-safety"]
    return [*kept, *warnings, "-DHWY_COMPILE_ONLY_STATIC", f"-isystem{CACHE}/env/include"]


def compile_commands() -> dict[Path, list[str]]:
    """Each source's command. The files of a unity build share theirs, but are checked singly."""
    commands: dict[Path, list[str]] = {}
    for entry in json.loads((ROOT / "build" / "compile_commands.json").read_text()):
        sources = [Path(entry["file"]).resolve()]
        if sources[0].parent.name == "Unity":
            sources = [ROOT / name for name in layering.INCLUDE.findall(sources[0].read_text())]
        commands |= dict.fromkeys(sources, shlex.split(entry["command"]))
    return commands


def clang_tidy(files: list[str]) -> bool:
    os.environ["PATH"] = f"{NATIVE_TOOLS}{os.pathsep}{os.environ['PATH']}"
    if not generate_headers():
        return False
    commands = compile_commands()
    sources = [ROOT / path for path in files if ROOT / path in commands]
    marks = {source: PASSED / tidy_key(source, for_clang(commands[source])) for source in sources}
    due = {source: commands[source] for source in sources if not marks[source].exists()}
    PASSED.mkdir(exist_ok=True)

    def precompile(header: str) -> bool:
        """Clang cannot read GCC's precompiled headers, so it gets its own."""
        flags = for_clang(commands[Path(header + ".cxx").resolve()])
        output = ("-fpch-instantiate-templates", "-o", header + ".clang")
        return run(NATIVE_TOOLS / "clang-22", "-x", "c++-header", *flags, header, *output)

    def check(source: Path) -> bool:
        flags = for_clang(due[source])
        if header := precompiled_header(due[source]):
            flags += ["-include-pch", header + ".clang"]
        passed = run(NATIVE_TOOLS / "clang-tidy", "--quiet", source, "--", *flags)
        if passed:
            marks[source].touch()
        return passed

    headers = set(filter(None, map(precompiled_header, due.values())))
    with ThreadPoolExecutor(int(os.environ.get("JOBS", len(os.sched_getaffinity(0))))) as pool:
        return all(list(pool.map(precompile, headers))) and all(list(pool.map(check, due)))


def check_layering(files: list[str]) -> bool:
    problems = [
        problem
        for path in files
        for problem in layering.violations(path, (ROOT / path).read_text())
    ]
    print(*(problem + "\n" for problem in problems), sep="", end="")
    return not problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    files = [str(path.resolve().relative_to(ROOT)) for path in parser.parse_args().files]
    files = files or project_files()
    native = [path for path in files if path.endswith((".cc", ".h"))]
    python = [path for path in files if path.endswith((".py", ".pyi"))]
    typed = [path for path in python if not Path(path).name.startswith(("test_", "conftest"))]

    results = {}
    if python:
        results["ruff"] = run(PYTHON_TOOLS / "ruff", "check", *python)
        results["ruff format"] = run(PYTHON_TOOLS / "ruff", "format", "--check", *python)
    if typed:
        results["mypy"] = run(PYTHON_TOOLS / "mypy", *typed)
    if native:
        results["layering"] = check_layering(native)
        results["clang-format"] = run(NATIVE_TOOLS / "clang-format", "-n", "--Werror", *native)
        results["clang-tidy"] = clang_tidy(native)
    for name, passed in results.items():
        print(f"{name}: {'ok' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
