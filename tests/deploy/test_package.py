"""The archive, `make install`, and the engine as an installed library."""

import os
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.deploy.tools import DEMO, ROOT, hiding, run, upload_and_infer
from tests.e2e.mock_s3 import KEY_ID, SECRET, TOKEN, MockS3, isolate
from tests.e2e.rest_client import call
from tests.support import tiny_generators
from tests.support.server import BUILD, Server
from tests.support.speech import clip, form

pytestmark = pytest.mark.slow

ENVIRONMENT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxd" / "env"


def assert_works_alone(program, examples, store, *hidden):
    launcher = hiding(ENVIRONMENT, *hidden)
    assert run(*launcher, "ls", ENVIRONMENT) == ""
    with Server(store, binary=program, launcher=launcher) as server:
        assert "seven" in upload_and_infer([*launcher, program], server.grpc_address, examples)


def test_archive_runs_without_the_checkout_or_the_environment(tmp_path):
    (archive,) = (BUILD / "package").glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path / "some where", filter="data")
    folder = tmp_path / "some where" / "onnxd"
    assert_works_alone(folder / "bin" / "onnxd", folder / "share", tmp_path / "store", ROOT)
    for library in ("libgrpc", "libprotobuf", "libonnx", "libhwy", "tbb", "openssl", "libstdcxx"):
        assert any((folder / "licenses" / library).iterdir())


def test_libraries_for_s3_and_audio_are_needed_only_at_first_use(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    folder = shutil.copytree(BUILD / "package" / "onnxd", tmp_path / "onnxd")
    whisper = tiny_generators.whisper(tmp_path / "store" / "whisper" / "1")
    keys = {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": TOKEN,
    }
    options = {"binary": folder / "bin" / "onnxd", "launcher": hiding(ENVIRONMENT), "env": keys}

    def transcribe(repository):
        with Server(repository, f"--cache-folder={tmp_path / 'cache'}", **options) as server:
            body = form(clip(1).file, model="whisper")
            return call(server, "POST", "/v1/audio/transcriptions", *body)

    with MockS3() as s3:
        s3.put({f"whisper/1/{file.name}": file.read_bytes() for file in whisper.iterdir()})
        assert transcribe(s3.url).status == 200

        for library in (*folder.glob("lib/libaws*"), *folder.glob("lib/libFLAC*")):
            library.unlink()
        assert "libFLAC" in transcribe(tmp_path / "store").json["error"]["message"]
        with pytest.raises(RuntimeError, match="an s3:// repository needs the library libaws-c-s3"):
            transcribe(s3.url)


@pytest.mark.timeout(3600)
def test_install_from_a_git_url(tmp_path):
    clone, prefix = tmp_path / "clone", tmp_path / "prefix"
    run("git", "clone", ROOT.as_uri(), clone)
    run("make", "-C", clone, "install", f"PREFIX={prefix}")
    assert_works_alone(prefix / "bin" / "onnxd", DEMO, tmp_path / "store", clone)


def test_outside_project_builds_against_the_installed_engine(tmp_path):
    cmake, prefix, build = ENVIRONMENT / "bin" / "cmake", tmp_path / "prefix", tmp_path / "build"
    run(cmake, "--install", BUILD, "--prefix", prefix)
    settings = [f"-DCMAKE_PREFIX_PATH={prefix};{ENVIRONMENT}"]
    settings.append(f"-DCMAKE_CXX_COMPILER={ENVIRONMENT}/bin/g++")
    run(cmake, "-S", Path(__file__).parent / "consumer", "-B", build, *settings)
    run(cmake, "--build", build)
    assert run(build / "name_digit", DEMO / "digits.onnx") == "one\n"
