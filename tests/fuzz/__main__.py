"""Runs the coverage-guided fuzzers. Each keeps its corpus, log and finds in build/fuzz/NAME."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.fuzz import fuzzers, model_seeds


def fuzz(name: str, minutes: float) -> bool:
    folder = fuzzers.BUILD.parent / "fuzz" / name
    corpus, log = folder / "corpus", folder / "log"
    if not corpus.exists():
        corpus.mkdir(parents=True)
        for seed in fuzzers.SEEDS[name]():
            model_seeds.save(seed, corpus)
        if name == "model":
            pytest = [sys.executable, "-m", "pytest", "-q", "-p", model_seeds.__name__]
            environment = {**os.environ, "ONNXD_RECORD_MODELS": str(corpus)}
            subprocess.run([*pytest, "tests/engine"], env=environment, check=True)
    finds = fuzzers.FINDS.glob(name)
    clean = fuzzers.run(name, log, f"-max_total_time={minutes * 60:.0f}", corpus, *finds)
    lines = log.read_text(errors="replace").splitlines()
    print(
        f"{name}: {'clean' if clean else f'FAILED, see {log}'}", *lines[-1:], sep=". ", flush=True
    )
    return clean


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "names", nargs="*", choices=list(fuzzers.SEEDS), metavar="|".join(fuzzers.SEEDS)
)
parser.add_argument("--minutes", type=float, default=20, help="for each fuzzer")
options = parser.parse_args()
with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
    results = pool.map(lambda name: fuzz(name, options.minutes), options.names or fuzzers.SEEDS)
    sys.exit(0 if all(list(results)) else 1)
