"""Files that are not models are named for what they are."""

import gzip
import io
import json
import os
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest

from tests.support import engine

MODEL = engine.text_model(
    "g (float[64] x) => (float[64] y) { y = Add(x, w) }", initializers={"w": np.ones(64, "f")}
).SerializeToString()


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, MODEL)
    return buffer.getvalue()


def tarred():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        entry = tarfile.TarInfo("model.onnx")
        entry.size = len(MODEL)
        archive.addfile(entry, io.BytesIO(MODEL))
    return buffer.getvalue()


def safetensors():
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(4)


FILES = {
    "zip": zipped("model.onnx"),
    "PyTorch checkpoint": zipped("model/data.pkl"),
    "gzip": gzip.compress(MODEL),
    "tar archive": tarred(),
    "safetensors": safetensors(),
    "pickle": pickle.dumps({"weights": [1.0]}, protocol=2),
    "HTML": b"\xef\xbb\xbf\r\n<!DOCTYPE html>\r\n<html><body>Sign in</body></html>",
    "LFS": b"version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\nsize 5\r\n",
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(64),
    "TensorFlow Lite": b"\x1c\0\0\0TFL3" + bytes(64),
    "frozen graph": b"\x0a\x1b\x0a\x01x\x12\x0bPlaceholder\x2a\x09\x0a\x05dtype\x12\x00",
    "JSON": b'{"error": "Invalid username or password."}',
    "text form": b"ir_version: 10\ngraph {\n}\n",
    "plain text": b"import onnx\nmodel = onnx.ModelProto(ir_version=10)\n",
    "not an ONNX model": bytes(1000),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_named_for_what_it_is(kind):
    report = engine.check(FILES[kind])
    assert report.verdict == "rejected"
    assert len(report.findings) == 1
    assert kind in report.text


def test_a_model_cut_anywhere_before_its_opsets_is_called_truncated():
    for length in range(1, MODEL.index(b"ai.onnx.ml") - 10):
        report = engine.check(MODEL[:length])
        assert report.verdict == "rejected", length
        assert "truncated" in report.text, length


def test_what_cannot_be_read_is_a_finding(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, cause in [("absent", "No such file"), (".", "folder"), ("pipe", "regular file")]:
        report = engine.check(tmp_path / path)
        assert report.codes == ["file-unreadable"]
        assert cause in report.text
