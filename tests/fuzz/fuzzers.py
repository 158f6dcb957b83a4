"""The fuzzers of the sanitized build, and how they are run."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from tests.fuzz import file_seeds, model_seeds, tokenizer_seeds, wire_seeds
from tests.support import chat_templates

BUILD = Path(__file__).parents[2] / "build" / "address"
# Inputs that once made a fuzzer fail, by fuzzer.
FINDS = Path(__file__).parent / "finds"
SEEDS: dict[str, Callable[[], Iterator[bytes]]] = {
    "model": model_seeds.from_cases,
    "grpc": wire_seeds.grpc_calls,
    "rest": wire_seeds.http_requests,
    "tokenizer": tokenizer_seeds.files_and_texts,
    "template": chat_templates.seeds,
    "csv": file_seeds.tables,
    "image": file_seeds.images,
    "audio": file_seeds.sounds,
}
SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "allocator_may_return_null=1:quarantine_size_mb=64:malloc_context_size=8",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}
LIMITS = ["-timeout=60", "-rss_limit_mb=2500", "-malloc_limit_mb=512", "-max_len=32768"]
# After more changes in a row, hardly any input is still accepted.
DEPTH = "-mutate_depth=2"
# Each of these would halve the rate. Leaks are still looked for once, at the end.
ECONOMIES = ["-entropic=0", "-detect_leaks=0", "-print_funcs=0"]


def run(name: str, log: Path, *arguments: object) -> bool:
    """Runs a fuzzer with libFuzzer's arguments. False if it found a fault, which `log` shows."""
    # On a disk, the fuzzers of the server would mostly wait for uploads to be synced.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch, log.open("wb") as output:
        models = wire_seeds.write_models(Path(scratch, "models"))
        environment = {**os.environ, **SANITIZER_OPTIONS}
        environment |= {"TMPDIR": scratch, "ONNXD_FUZZ_MODELS": str(models)}
        command = [BUILD / "bin" / f"{name}_fuzzer", *LIMITS, DEPTH, *ECONOMIES, *arguments]
        ended = subprocess.run(
            [*map(str, command), f"-artifact_prefix={log.parent}/"],
            stdout=output,
            stderr=output,
            env=environment,
        )
    return ended.returncode == 0
