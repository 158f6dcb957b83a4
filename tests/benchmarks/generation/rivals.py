"""ONNX Runtime GenAI, llama.cpp and faster-whisper. Each measurement has a process of its own."""

import json
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np

from tests.benchmarks.generation import workload
from tests.benchmarks.generation.workload import THREADS, Rates, new_prompt
from tests.models import generator_zoo, zoo

LLAMA = zoo.CACHE.parent / "llama.cpp"
FILES = generator_zoo.CACHE / "rivals"
# PyTorch goes first, because it needs a newer libstdc++ than the one that the rivals would load.
CALL = """
import pickle, sys, torch
function, arguments = pickle.load(sys.stdin.buffer)
with open(sys.argv[1], "wb") as result:
    pickle.dump(function(*arguments), result)
"""


def apart[T](function: Callable[..., T], *arguments: object) -> T:
    """Calls the function in a new process of the models environment."""
    with tempfile.NamedTemporaryFile() as result:
        call = pickle.dumps((function, arguments))
        subprocess.run([zoo.MODELS_PYTHON, "-c", CALL, result.name], input=call, check=True)
        return cast(T, pickle.load(result))


def convert() -> None:
    """Writes each rival's own files. GenAI's compute logits only for the last position."""
    from tests.models.builders import generators

    if FILES.exists():
        return
    staging = FILES.with_name(".rivals")
    staging.mkdir(exist_ok=True)
    for precision in ("fp32", "int4"):
        generators.genai(
            generator_zoo.SMOLLM2, staging / precision, precision, "prune_lm_head=true"
        )
    exact, small = staging / "fp32.gguf", staging / "int4.gguf"
    to_gguf = [LLAMA / "convert_hf_to_gguf.py", generators.download(generator_zoo.SMOLLM2)]
    whisper = ["--model", generators.download(generator_zoo.WHISPER), "--force"]
    whisper += ["--copy_files", "tokenizer.json", "preprocessor_config.json"]
    whisper += ["--quantization", "float32", "--output_dir", str(staging / "whisper")]
    commands: list[list[object]] = [
        [sys.executable, *to_gguf, "--outtype", "f32", "--outfile", exact],
        [LLAMA / "build/bin/llama-quantize", "--pure", exact, small, "Q4_0"],
        [sys.executable, "-m", "ctranslate2.converters.transformers", *whisper],
    ]
    for command in commands:
        subprocess.run(list(map(str, command)), check=True)
    staging.rename(FILES)


def genai(precision: str) -> Rates:
    import onnxruntime_genai as og

    og.disable_telemetry_events()
    config = og.Config(str(FILES / precision))
    options = {"session_options": {"intra_op_num_threads": THREADS}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = og.Model(config)

    def run(streams: int, prompt: int, new_tokens: int) -> tuple[float, float]:
        """The seconds to the first token, and from there to the last."""
        parameters = og.GeneratorParams(model)
        length = prompt + new_tokens + 1
        parameters.set_search_options(
            batch_size=streams, max_length=length, min_length=length, do_sample=False
        )
        generator = og.Generator(model, parameters)
        prompts = np.array([new_prompt(prompt) for _ in range(streams)], np.int32)
        start = time.perf_counter()
        generator.append_tokens(prompts)
        generator.generate_next_token()
        first = time.perf_counter()
        for _ in range(new_tokens):
            generator.generate_next_token()
        return first - start, time.perf_counter() - first

    run(1, workload.LONG_PROMPT, 4)
    new, streams = workload.NEW_TOKENS, workload.STREAMS
    return Rates(
        one_stream=new / run(1, workload.SHORT_PROMPT, new)[1],
        prompt=workload.LONG_PROMPT / run(1, workload.LONG_PROMPT, 0)[0],
        streams=streams * new / run(streams, workload.SHORT_PROMPT, new)[1],
    )


def llama_cpp(precision: str) -> Rates:
    """Its cache is float16, as by default. It is not asked to sample."""

    def run(prompt: int, new_tokens: int, streams: str) -> list[dict[str, float]]:
        command = [LLAMA / "build/bin/llama-batched-bench", "-m", FILES / f"{precision}.gguf"]
        options = f"-t {THREADS} -c 8192 -npp {prompt} -ntg {new_tokens} -npl {streams}"
        words = [*map(str, command), *options.split(), "--output-format", "jsonl"]
        lines = subprocess.run(words, check=True, capture_output=True, text=True).stdout
        return [json.loads(line) for line in lines.splitlines() if line.startswith("{")]

    one, many = run(workload.SHORT_PROMPT, workload.NEW_TOKENS, f"1,{workload.STREAMS}")
    # The first of the two warms it up.
    _, prompt = run(workload.LONG_PROMPT, 1, "1,1")
    return Rates(one["speed_tg"], prompt["speed_pp"], many["speed_tg"])


def faster_whisper(clip: Path, repeats: int) -> tuple[float, str]:
    """The median seconds, and the transcript. It is given samples, so it decodes no file."""
    import scipy.io.wavfile
    import scipy.signal
    from faster_whisper import WhisperModel

    rate, sound = scipy.io.wavfile.read(clip)
    samples = scipy.signal.resample_poly(sound / 32768, 16000, rate).astype(np.float32)
    model = WhisperModel(str(FILES / "whisper"), "cpu", compute_type="float32", cpu_threads=THREADS)
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        segments, _ = model.transcribe(
            samples, language="en", beam_size=1, temperature=0, without_timestamps=True
        )
        text = "".join(segment.text for segment in segments)
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[1:])), text


def memory_bandwidth() -> float:
    """The bytes a second that the threads can read: the best of some sums of 1 GiB."""
    import torch

    torch.set_num_threads(THREADS)
    values = torch.ones(1 << 28)
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        values.sum()
        seconds.append(time.perf_counter() - start)
    return values.nbytes / min(seconds)
