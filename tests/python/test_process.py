"""Signals, forks and the end of the interpreter, each in a process of its own."""

import os
import subprocess
import sys

import onnx
import pytest

from tests.support import engine

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import onnxd

loop, matmul = onnxd.InferenceSession("loop.onnx"), onnxd.InferenceSession("matmul.onnx")
ENDLESS = {"n": np.array(2**62)}

def multiplies(session=matmul):
    return bool((session.run(None, {"x": np.ones((256, 256), np.float32)})[0] == 256).all())

def once_running(action):
    '''Acts from another thread, once the process has computed for a while.'''
    def wait(start=time.process_time()):
        while time.process_time() < start + 0.1:
            time.sleep(0.01)
        action()
    threading.Thread(target=wait).start()

def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
"""
LOOP = """g (int64 n) => (float y) {
    zero = Constant<value = float {0}>()
    y = Loop(n, , zero) <body = b (int64 i, bool go, float x) => (bool on, float next) {
        on = Identity(go)  next = Cos(x) }> }"""


@pytest.fixture
def succeeds(tmp_path):
    onnx.save(engine.text_model(LOOP), tmp_path / "loop.onnx")
    graph = "g (float[N,N] x) => (float[N,N] y) { y = MatMul(x, x) }"
    onnx.save(engine.text_model(graph), tmp_path / "matmul.onnx")

    def run(script):
        env = os.environ | {"PYTHONPATH": str(engine.BUILD / "python")}
        command = [sys.executable, "-c", PRELUDE + script]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, timeout=120)
        assert (done.returncode, done.stderr.decode()) == (0, "")

    return run


def test_importing_needs_only_numpy(succeeds):
    succeeds("""
names = {name.partition(".")[0] for name in sys.modules} - set(sys.stdlib_module_names)
assert {n for n in names if n[0] != "_"} <= {"numpy", "onnxd", "nanobind_backend"}, names
""")


def test_ctrl_c_ends_a_run_however_often_the_handler_is_set(succeeds):
    succeeds("""
for _ in range(2):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    time.sleep(0.01)
    once_running(interrupt)
    try:
        loop.run(None, ENDLESS)
        sys.exit("it returned")
    except KeyboardInterrupt:
        assert multiplies()
""")


def test_a_handler_that_raises_nothing_lets_the_run_go_on_until_it_is_terminated(succeeds):
    succeeds("""
options = onnxd.RunOptions()
signal.signal(signal.SIGINT, lambda *_: once_running(lambda: setattr(options, "terminate", True)))
time.sleep(0.01)
once_running(interrupt)
for n in 2**62, 1:
    try:
        loop.run(None, {"n": n}, options)
        sys.exit("it returned")
    except onnxd.RunError as error:
        assert error.code == "CANCELLED" and options.terminate
options.terminate = False
assert loop.run(None, {"n": 1}, options)[0] == 1
""")


def test_children_that_are_forked_amid_runs_can_run_and_load(succeeds):
    succeeds("""
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
done = threading.Event()
def keep_running():
    while not done.is_set():
        multiplies()
threading.Thread(target=keep_running, daemon=True).start()
for _ in range(20):
    assert multiplies()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        works = multiplies() and multiplies(onnxd.InferenceSession("matmul.onnx"))
        os._exit(not works)
    assert os.waitpid(child, 0)[1] == 0
done.set()
""")


def test_the_process_ends_well_while_daemon_threads_run(succeeds):
    succeeds("""
def keep_running():
    while True:
        loop.run(None, {"n": np.array(100)})
for work in keep_running, keep_running, lambda: loop.run(None, ENDLESS):
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.05)
""")
