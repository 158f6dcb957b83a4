"""The set-up scripts on a machine with no conda, with a local file in place of the release."""

import hashlib
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BASIC_TOOLS = "bash cat chmod cmp curl dirname flock mkdir mv rm sha256sum uname"
# Stands in for micromamba: `env ACTION --prefix DIR --file LIST`.
RELEASE = b'#!/usr/bin/env bash\nmkdir -p "$4/conda-meta"\necho "$2" >>"$4/calls"\n'


class Machine:
    def __init__(self, folder):
        self.bin = folder / "bin"
        self.bin.mkdir()
        for tool in BASIC_TOOLS.split():
            (self.bin / tool).symlink_to(shutil.which(tool))
        self.checkout = folder / "a checkout"
        shutil.copytree(ROOT / "scripts", self.checkout / "scripts")
        shutil.copy(ROOT / "environment.yml", self.checkout)
        self.release = folder / "release"
        self.release.write_bytes(RELEASE)
        self.cache = folder / "a home" / ".cache" / "onnxd"
        self.environment = {
            "PATH": str(self.bin),
            "HOME": str(folder / "a home"),
            "MICROMAMBA_URL": self.release.as_uri(),
            "MICROMAMBA_SHA256": hashlib.sha256(RELEASE).hexdigest(),
        }

    def install(self):
        command = [self.checkout / "scripts" / "install-deps.sh", "build"]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def calls(self):
        return (self.cache / "env" / "calls").read_text().split()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_downloads_once_and_updates_only_when_the_list_changes(machine):
    assert machine.install().returncode == 0
    machine.release.unlink()
    assert machine.install().returncode == 0
    assert machine.calls() == ["create"]

    with (machine.checkout / "environment.yml").open("a") as packages:
        packages.write("  - zstd\n")
    assert machine.install().returncode == 0
    assert machine.calls() == ["create", "update"]


def test_download_that_is_not_the_pinned_one_is_neither_run_nor_kept(machine):
    del machine.environment["MICROMAMBA_SHA256"]
    result = machine.install()
    assert result.returncode != 0
    assert hashlib.sha256(RELEASE).hexdigest() in result.stderr
    assert not list(machine.cache.glob("micromamba*/*")) and not (machine.cache / "env").exists()


def test_failed_download_says_what_to_do(machine):
    machine.release.unlink()
    result = machine.install()
    assert result.returncode != 0 and "on PATH" in result.stderr


@pytest.mark.parametrize("program", ["micromamba", "mamba", "conda"])
def test_program_on_path_needs_no_download(machine, program):
    machine.release.rename(machine.bin / program).chmod(0o755)
    assert machine.install().returncode == 0
    assert machine.calls() == ["create"]
