"""Short, repeatable runs of the sanitized builds. `make fuzz` has the long ones."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz import fuzzers, model_seeds
from tests.fuzz.mutants import Mutant

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
THREAD_BUILD = ROOT / "build" / "thread"
CONCURRENT_TESTS = [
    "test_concurrency.py",
    "test_scheduling.py",
    "test_durability.py::test_a_hundred_swaps_under_load_fail_no_request",
    "test_store.py::test_concurrent_uploads_to_replicas_all_get_distinct_versions",
    "test_lifecycle.py::test_metrics_and_statistics_count_the_calls_just_made",
    "test_lifecycle.py::test_stopping_finishes_queued_work_and_ends_streams",
    "test_rest_connections.py::test_a_client_that_hangs_up_stops_its_run",
    "test_rest_connections.py::test_a_request_in_progress_is_answered_at_shutdown",
]


def damaged(data, dice):
    """Keeps the length, so that the framing around the damage mostly still holds."""
    changed = bytearray(data)
    for _ in range(dice.randint(1, 3)):
        byte = dice.choice([0, 0x7F, 0xFF, dice.randrange(256), dice.choice(data)])
        changed[dice.randrange(len(data))] = byte
    return bytes(changed)


def inputs_of(name):
    seeds = list(fuzzers.SEEDS[name]())
    dice = random.Random(0)
    yield from seeds
    yield from (path.read_bytes() for path in (fuzzers.FINDS / name).glob("*"))
    yield from (damaged(dice.choice(list(filter(None, seeds))), dice) for _ in range(1500))
    if name == "model":
        for mutant in map(Mutant, range(3000)):
            yield model_seeds.with_inputs(mutant.model, mutant.inputs)


@pytest.mark.parametrize("name", fuzzers.SEEDS)
def test_seeds_finds_and_their_mutants_break_no_rule(name, tmp_path):
    corpus, log = tmp_path / "corpus", tmp_path / "log"
    corpus.mkdir()
    for data in inputs_of(name):
        model_seeds.save(data, corpus)
    clean = fuzzers.run(name, log, "-runs=0", corpus)
    text = log.read_text(errors="replace")
    assert clean, text[-8000:]
    assert int(text.rpartition("Done ")[2].split()[0]) > 1000


@pytest.mark.parametrize(
    "command",
    [
        [THREAD_BUILD / "tests" / "thread_pool_test"],
        [sys.executable, "-m", "pytest", "-q", *(f"tests/e2e/{t}" for t in CONCURRENT_TESTS)],
    ],
    ids=["thread pool", "server"],
)
def test_concurrent_work_has_no_data_race(command, tmp_path):
    suppressions = Path(__file__).with_name("prebuilt_races.txt")
    environment = {
        **os.environ,
        "ONNXD_BUILD_DIR": str(THREAD_BUILD),
        "TSAN_OPTIONS": f"suppressions={suppressions}:log_path={tmp_path}/race"
        ":ignore_noninstrumented_modules=1",
    }
    ended = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    reports = "".join(path.read_text() for path in tmp_path.iterdir())
    assert not reports, reports[:12000]
    assert ended.returncode == 0, ended.stdout + ended.stderr
