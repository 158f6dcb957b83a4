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
FLEET_TESTS = [
    "test_on_demand.py::test_models_that_each_need_most_of_the_budget_take_turns",
    "test_on_demand.py::test_a_run_waits_for_a_busy_model_to_end[sequence]",
    "test_ensembles.py::test_a_swap_fails_no_request_and_a_named_version_stays",
    "test_sequences.py::test_a_sequence_keeps_its_version_through_a_swap_and_a_canary[on-demand]",
    "test_rollouts.py::test_a_shadow_gives_way_to_live_requests",
    "test_tracing.py::test_each_step_of_an_ensemble_has_its_spans",
    "test_s3.py::test_an_outage_unloads_nothing",
    "test_response_cache.py::test_a_reload_drops_a_versions_replies",
    "test_continuous_batching.py::test_the_text_is_the_same_alone_streamed_and_among_others[gpt2]",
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
        [sys.executable, "-m", "pytest", "-q", *(f"tests/e2e/{t}" for t in FLEET_TESTS)],
    ],
    ids=["thread pool", "server", "fleet"],
)
def test_concurrent_work_has_no_data_race(command, tmp_path):
    suppressions = Path(__file__).with_name("prebuilt_races.txt")
    environment = {
        **os.environ,
        "ONNXD_BUILD_DIR": str(THREAD_BUILD),
        "TSAN_OPTIONS": f"suppressions={suppressions}:log_path={tmp_path}/race"
        # The server exits without joining threads that are slow to stop, or the S3 library's.
        ":ignore_noninstrumented_modules=1:report_thread_leaks=0",
    }
    ended = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    reports = "".join(path.read_text() for path in tmp_path.iterdir())
    assert not reports, reports[:12000]
    assert ended.returncode == 0, ended.stdout + ended.stderr
