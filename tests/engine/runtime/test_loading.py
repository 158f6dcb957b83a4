"""What was checked is what runs, and a failed load says whose fault it was."""

import contextlib
import os
import resource

import numpy as np
import onnx
import pytest

from tests.support import engine

ONE = np.float32([1])
# Small files are copied, and large ones are kept open.
SIZES = [1, 400_000]
LAYOUTS = ["inline", "external", "one file each"]


def save_scaler(folder, weight, size, layout):
    """y = x * (the sum of twelve maxima) + b, where a request may override b."""
    names = [f"w{i}" for i in range(12)]
    nodes = " ".join(f"m{name} = ReduceMax ({name})" for name in names)
    terms = ", ".join(f"m{name}" for name in names)
    graph = f"""g (float[1] x, float[1] b) => (float[1] y) {{
        {nodes} w = Sum ({terms}) p = Mul (x, w) y = Add (p, b) }}"""
    weights = {name: np.full(size // 3 + 1, weight, np.float32) for name in names}
    folder.mkdir()
    onnx.save(
        engine.text_model(graph, initializers={**weights, "b": 0 * ONE}),
        folder / "model.onnx",
        save_as_external_data=layout != "inline",
        all_tensors_to_one_file=layout == "external",
        location="weights.bin",
        size_threshold=0,
    )
    return folder / "model.onnx"


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("size", SIZES)
def test_an_override_uses_the_loaded_files_after_they_were_replaced(tmp_path, size, layout):
    loaded = engine.load(save_scaler(tmp_path / "live", 3, size, layout))
    for file in save_scaler(tmp_path / "next", 5, size, layout).parent.iterdir():
        file.replace(tmp_path / "live" / file.name)
    assert loaded.run({"x": ONE, "b": ONE})[0] == 37


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", SIZES)
def test_an_override_never_uses_bytes_that_changed_in_place(tmp_path, size, layout):
    path = save_scaler(tmp_path / "live", 3, size, layout)
    loaded = engine.load(path)
    originals = {file: file.read_bytes() for file in path.parent.iterdir()}
    for file in save_scaler(tmp_path / "next", 5, size, layout).parent.iterdir():
        live = path.parent / file.name
        before = live.stat()
        live.write_bytes(file.read_bytes())
        os.utime(live, ns=(before.st_atime_ns, before.st_mtime_ns))
    if size > 1:
        with pytest.raises(engine.RunError, match="FAILED_PRECONDITION.*has changed"):
            loaded.run({"x": ONE, "b": ONE})
        assert loaded.run({"x": ONE})[0] == 36
        for file, content in originals.items():
            file.write_bytes(content)
    assert loaded.run({"x": ONE, "b": ONE})[0] == 37


def test_an_override_without_memory_says_so_and_works_later(tmp_path):
    loaded = engine.load(save_scaler(tmp_path / "m", 3, SIZES[1], "external"))
    with (
        engine.memory_budget(engine.memory_in_use() + 100_000),
        pytest.raises(engine.RunError, match="RESOURCE_EXHAUSTED"),
    ):
        loaded.run({"x": ONE, "b": ONE})
    assert loaded.run({"x": ONE, "b": ONE})[0] == 37


def test_a_model_without_overridable_initializers_keeps_no_file_open(tmp_path):
    graph = "g (float[1] x) => (float[N] y) { y = Add (x, w) }"
    onnx.save(engine.text_model(graph, initializers={"w": np.ones(2**20, "f")}), tmp_path / "m")
    engine.check(tmp_path / "m")
    before = len(os.listdir("/proc/self/fd"))
    loaded = engine.load(tmp_path / "m")
    assert len(os.listdir("/proc/self/fd")) == before
    assert loaded.run({"x": ONE})[0][0] == 2


@contextlib.contextmanager
def descriptors_left(count):
    spares = [os.open(os.devnull, os.O_RDONLY) for _ in range(count + 1)]
    for spare in spares:
        os.close(spare)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (spares[-1], limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("left", [0, 1])
def test_a_lack_of_descriptors_is_not_blamed_on_the_model(tmp_path, left):
    path = save_scaler(tmp_path / "m", 3, SIZES[1], "external")
    model = onnx.load(path, load_external_data=False)
    model.doc_string = "x" * 2**21  # Too large to be copied, so its file stays open.
    path.write_bytes(model.SerializeToString())
    assert engine.check(path).codes == []
    with descriptors_left(left):
        report = engine.check(path)
    assert report.codes == ["file-unreadable"]


def test_external_data_that_cannot_be_looked_at_is_not_called_missing(tmp_path):
    path = save_scaler(tmp_path / "m", 3, 1, "external")
    (path.parent / "weights.bin").unlink()
    assert engine.check(path).codes == ["external-file-missing"]
    (path.parent / "weights.bin").symlink_to("weights.bin")
    assert engine.check(path).codes == ["file-unreadable"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_shortage_of_memory_during_a_load_has_its_own_code(tmp_path, layout):
    path = save_scaler(tmp_path / "m", 3, 30_000, layout)
    codes = set()
    for spare in range(1, 1_600_000, 37_000):
        with engine.memory_budget(engine.memory_in_use() + spare):
            codes.update(engine.check(path).codes)
    assert codes == {"limit-memory"}


def test_stored_strings_count_against_the_memory_budget():
    graph = "g (int64[1] i) => (string[1] y) { y = Gather (table, i) }"
    model = engine.text_model(graph, initializers={"table": np.array(["x" * 2**20] * 8, object)})
    before = engine.memory_in_use()
    loaded = engine.load(model)
    assert engine.memory_in_use() - before > 8 * 2**20
    assert len(loaded.run({"i": np.array([7])})[0][0]) == 2**20


def test_a_load_stops_at_its_deadline_and_blames_nothing():
    # Folding these would take minutes.
    nodes = " ".join(f"v{i + 1} = MatMul (v{i}, v{i})" for i in range(3000))
    model = engine.text_model(
        f"g (float x) => (float[N,N] y) {{ {nodes} y = Add (x, v3000) }}",
        initializers={"v0": np.eye(1024, dtype=np.float32)},
    )
    assert engine.Model(model, 1, True, {}, timeout=0.1).report.codes == ["load-cancelled"]
