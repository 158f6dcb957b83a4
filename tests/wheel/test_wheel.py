"""The wheel that `make wheel` wrote, and installs from a git URL and from a source archive."""

import os
import re
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests.deploy.tools import ROOT, run, upload_and_infer
from tests.e2e.mock_s3 import KEY_ID, SECRET, TOKEN, MockS3, isolate
from tests.e2e.rest_client import call
from tests.support import tiny_generators
from tests.support.server import BUILD, Server
from tests.support.speech import clip, form
from tests.wheel.installation import CACHE, TOOLS, Installation

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

PYTHONS = {
    "oldest": CACHE / "env-oldest-python" / "bin" / "python",
    "newest": CACHE / "env-newest-python" / "bin" / "python",
    # The others bring a new libstdc++ of their own. This one loads the system's.
    "system": Path("/usr/bin/python3"),
}


@pytest.fixture(scope="module")
def wheel():
    (wheel,) = (BUILD / "wheel").iterdir()
    return wheel


@pytest.fixture(scope="module", params=PYTHONS)
def installed(request, tmp_path_factory, wheel):
    if not PYTHONS[request.param].exists() and request.param == "system":
        pytest.skip("the system has no Python")
    installation = Installation(tmp_path_factory.mktemp("user"), PYTHONS[request.param])
    installation.install(wheel)
    yield installation
    shutil.rmtree(installation.folder)


def assert_runs_serves_and_checks(user):
    assert user.run("find", ROOT, CACHE / "env", "-mindepth", "1") == ""
    user.run(user.python, "as_a_user.py", "onnxd")
    with Server(user.folder / "store", binary=user.command, launcher=user.launcher) as server:
        command = [*user.launcher, user.command]
        assert "seven" in upload_and_infer(command, server.grpc_address, user.folder)
    user.run(user.python, "-c", "import as_a_user; as_a_user.serve_and_check()")
    with pytest.raises(RuntimeError, match="rejected for 3 problems"):
        user.run(user.python, "-m", "onnxd", "check", "broken.onnx")


def assert_imports_beside(user, *others):
    """Each library takes each place in the order, and comes before and after each other one."""
    names = ["onnxd", *others]
    for first in range(len(names)):
        order = names[first:] + names[:first]
        for imports in (order, order[::-1]):
            # With or without onnxd, conda-forge's PyTorch cannot follow an ONNX Runtime that came
            # first: that loads the system's libstdc++, which may be too old for it.
            if imports[0] != "onnxruntime" or "torch" not in imports:
                user.run(user.python, "as_a_user.py", *imports)


def test_wheel_is_small_and_holds_only_the_product(wheel):
    assert wheel.stat().st_size < 40e6
    with zipfile.ZipFile(wheel) as archive:
        files = archive.infolist()
    names = [file.filename for file in files]
    assert [name for name in names if re.search(r"(^|/)tests/|\.(h|cc|a|pyc)$", name)] == []
    libraries = [file.CRC for file in files if ".so" in file.filename]
    assert len(libraries) == len(set(libraries))
    assert {"onnxd/py.typed", "onnxd/_engine.pyi", "onnxd/_native/share/cacert.pem"} < set(names)
    for library in ("nanobind", "libgrpc", "libprotobuf", "libonnx", "tbb", "libstdcxx", "soxr"):
        assert any(name.startswith(f"onnxd/_native/licenses/{library}/") for name in names)


def test_auditwheel_agrees_with_the_tag(wheel):
    *_, python, abi, platform = wheel.stem.split("-")
    assert (python, abi) == ("cp310", "abi3")
    verdict = " ".join(run(TOOLS / "auditwheel", "show", wheel).split())
    assert f'consistent with the following platform tag: "{platform}"' in verdict


def test_runs_serves_and_checks(installed):
    assert_runs_serves_and_checks(installed)


def test_command_becomes_the_program_without_importing_the_package(installed, tmp_path):
    user = installed
    imports = subprocess.run(
        [user.command, "--no-such-flag"],
        env={"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
    )
    assert imports.returncode == 2
    assert "_onnxd_command" in imports.stderr and "numpy" not in imports.stderr

    with Server(tmp_path, binary=user.command, launcher=user.launcher) as server:
        program = Path(f"/proc/{server.process.pid}/exe").resolve()
        # Where `onnxd pull` looks on a machine that has no authorities of its own.
        assert (program.parents[1] / "share" / "cacert.pem").is_file()
        assert server.stop(signal.SIGINT) == 0

    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([user.command, "--help"], stdout=writer).returncode == -signal.SIGPIPE
    os.close(writer)


def test_program_finds_the_libraries_that_it_opens_at_first_use(installed, tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    whisper = tiny_generators.whisper(tmp_path / "whisper")
    keys = {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": TOKEN,
    }
    options = {"binary": installed.command, "launcher": installed.launcher, "env": keys}
    with MockS3() as s3:
        s3.put({f"whisper/1/{file.name}": file.read_bytes() for file in whisper.iterdir()})
        with Server(s3.url, f"--cache-folder={tmp_path / 'cache'}", **options) as server:
            body = form(clip(1).file, model="whisper")
            assert call(server, "POST", "/v1/audio/transcriptions", *body).status == 200


def test_global_copies_of_its_libraries_replace_no_part_of_them(installed):
    """The worst neighbour: the very libraries that it bundles, opened first with RTLD_GLOBAL."""
    libraries = [
        f"{CACHE}/env/lib/lib{name}.so" for name in ("stdc++", "onnx", "tbb", "re2", "png")
    ]
    script = f"""if True:
        import ctypes, as_a_user
        for path in {libraries}:
            ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        import onnxd
        as_a_user.use(["onnxd"])"""
    log = installed.folder / "bindings"
    variables = {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": str(log)}
    run(installed.python, "-c", script, cwd=installed.folder, env=variables)
    (log,) = installed.folder.glob("bindings.*")
    bindings = re.findall(r"binding file (.*) \[0\] to (.*) \[0\]: .* `(.*)'", log.read_text())
    ours = [(target, name) for source, target, name in bindings if "site-packages/onnxd/" in source]
    assert len(ours) > 1000
    # Only the exception runtime and the allocators, C++'s and oneTBB's, are shared.
    shared = re.compile(r"^(_Unwind_|__cxa_|__gxx_|_Z[nd][wal]|scalable_)|exception|terminate")
    from_environment = {name for target, name in ours if target.startswith(f"{CACHE}/env/")}
    assert {name for name in from_environment if not shared.search(name)} == set()


def test_imports_beside_onnx_onnxruntime_and_grpcio(installed):
    packages = {"onnx": "onnx", "onnxruntime": "onnxruntime", "grpcio": "grpc"}
    if installed.python.resolve() == PYTHONS["newest"].resolve():
        del packages["onnxruntime"]  # It has no wheel for that Python yet.
    installed.install("--only-binary=:all:", *packages)
    assert_imports_beside(installed, *packages.values())


def beside_torch(folder):
    return Installation(folder, CACHE / "venv-models" / "bin" / "python", "--system-site-packages")


def test_imports_beside_torch_too(tmp_path, wheel):
    user = beside_torch(tmp_path)
    user.install(wheel)
    assert_imports_beside(user, "onnx", "onnxruntime", "grpc", "torch")


def test_install_from_a_git_url(tmp_path):
    user = beside_torch(tmp_path)
    user.install("--no-cache-dir", f"git+{ROOT.as_uri()}")
    assert_runs_serves_and_checks(user)
    assert_imports_beside(user, "onnx", "onnxruntime", "grpc", "torch")


def test_install_from_a_source_archive(tmp_path):
    run(TOOLS / "python", "-m", "build", "--sdist", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (archive,) = tmp_path.glob("*.tar.gz")
    user = Installation(tmp_path, PYTHONS["oldest"])
    user.install("--no-cache-dir", archive)
    assert_runs_serves_and_checks(user)
