"""Sentences embedded in a second with all-MiniLM-L6-v2 in float32, by onnxd and by its rivals.

onnxd and Infinity are called over HTTP, and the other rivals within their own processes. Each rival
first tries its settings, and keeps the fastest. onnxd runs with its defaults.
"""

import contextlib
import random
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

from tests.benchmarks.serving import embedding_rivals as rivals
from tests.benchmarks.serving.embedding_client import Load, Timed, embed_over_http
from tests.benchmarks.serving.load import Result, compare, verdict
from tests.models import task_zoo, zoo
from tests.support.server import ONNXD, Server

FOLDER = task_zoo.folder("minilm")
PUBLISHED_GRAPH = FOLDER / "onnx" / "model.onnx"
BULK = Load(clients=1, texts_per_request=256)
SINGLES = Load(clients=16, texts_per_request=1)
# Each load's title, and the lead over the fastest rival that onnxd aims at.
LOADS = {BULK: ("one client, 256 sentences a request", 1.3), SINGLES: ("16 clients, one each", 1.5)}
ORACLE = "sentence-transformers"
TOLERANCE = 1e-4
# Long enough for the last contender's threads to stop spinning.
PAUSE_SECONDS = 0.1
WARM_UP = Load(clients=1, texts_per_request=16)


@cache
def corpus() -> list[str]:
    """The 1,600 sentences of Python's language reference. Most have 13 to 51 tokens."""
    paragraphs = [
        " ".join(paragraph.split())
        for topic in topics.values()
        for paragraph in topic.split("\n\n")
        if re.match(r"\s*[A-Z][a-z]* [a-z]", paragraph)
    ]
    found = {part for text in paragraphs for part in re.split(r"(?<=[.?]) (?=[A-Z])", text)}
    # The file's limit is 128 tokens, and fastembed would cut the sentences there.
    tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    return sorted(t for t in found if t.endswith(".") and not tokenizer.encode(t).overflowing)


def sentences(count: int, seed: int) -> list[str]:
    return random.Random(seed).choices(corpus(), k=count)


@dataclass
class Contender:
    process: subprocess.Popen
    embed: Callable[[Load, list[str]], Timed]
    setting: object = "defaults"
    answers: list[np.ndarray] = field(default_factory=list)

    def measure(self, load: Load, rounds: Iterator[list[str]]) -> Result:
        time.sleep(PAUSE_SECONDS)
        timed = self.embed(load, next(rounds))
        self.answers.append(timed.embeddings)
        p50, p99 = np.percentile(timed.latencies or [0], [50, 99])
        return Result(len(timed.embeddings) / timed.seconds, p50, p99)

    def resident_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", status)[0])


def fastest[T](choices: Sequence[T], embed: Callable[..., Timed], load: Load, count: int) -> T:
    """Tries `embed(choice, load, texts)` on `count` sentences, and the two best once more."""
    load = Load(load.clients, min(load.texts_per_request, count))
    texts = sentences(count, seed=0)

    def seconds(choice: T) -> float:
        embed(choice, WARM_UP, texts[: WARM_UP.texts_per_request])
        return embed(choice, load, texts).seconds

    times = {choice: seconds(choice) for choice in choices}
    finalists = sorted(choices, key=times.__getitem__)[:2]
    return min(finalists, key=lambda choice: times[choice] + seconds(choice))


def fastest_graph(count: int) -> Path:
    """ONNX Runtime's transformer optimizer helps on some CPUs, and harms on others."""
    graphs = [PUBLISHED_GRAPH, zoo.model_path("minilm-optimized")]
    setting = rivals.LoopSetting(rivals.CORES, 4)
    with contextlib.ExitStack() as stack:
        loops = {
            graph: stack.enter_context(rivals.loop("onnx_runtime", FOLDER, graph))
            for graph in graphs
        }
        return fastest(graphs, lambda graph, *job: loops[graph].embed(setting, *job), BULK, count)


def race(contenders: Mapping[str, Contender], load: Load, count: int, rounds: int) -> None:
    """In each round, all get the same new sentences."""
    warm_up, *texts = (sentences(count, seed) for seed in range(1, rounds + 2))
    for contender in contenders.values():
        contender.embed(load, warm_up[: BULK.texts_per_request])
    calls = {name: partial(each.measure, load, iter(texts)) for name, each in contenders.items()}
    rates = {
        name: result.per_second for name, result in zip(calls, compare(calls, rounds), strict=True)
    }
    memory = {name: contender.resident_bytes() for name, contender in contenders.items()}
    for name, contender in contenders.items():
        error = np.abs(np.subtract(contender.answers, contenders[ORACLE].answers)).max()
        print(f"  {name:32}{memory[name] / 1e6:9,.0f} MB  error {error:.0e}  {contender.setting}")
        if not error <= TOLERANCE:
            raise RuntimeError(f"the embeddings of {name} are not those of {ORACLE}")
    ours = rates.pop("onnxd")
    best = max(rates, key=rates.__getitem__)
    verdict(f"over the fastest rival, {best}", ours / rates[best], at_least=LOADS[load][1])
    verdict("of Infinity's memory", memory["onnxd"] / memory["Infinity"], at_most=0.33)


def folder_for_rivals(scratch: Path, graph: Path) -> Path:
    """The repository's files, with its weights, and with `graph` where fastembed looks for it."""
    folder = scratch / "minilm"
    shutil.copytree(FOLDER, folder, ignore=shutil.ignore_patterns("onnx"))
    shutil.copyfile(graph, folder / "model.onnx")
    download = (
        "from huggingface_hub import hf_hub_download as get; import sys; print(get(*sys.argv[1:]))"
    )
    command = [
        zoo.MODELS_PYTHON,
        "-c",
        download,
        task_zoo.EMBEDDERS["minilm"],
        "model.safetensors",
    ]
    weights = subprocess.check_output(list(map(str, command)), text=True).strip()
    (folder / "model.safetensors").symlink_to(weights)
    return folder


def embeddings(seconds: float, rounds: int) -> None:
    # A measurement is a fixed number of sentences, which take a rival on two cores about `seconds`.
    wanted = round(170 * seconds)
    count = BULK.texts_per_request * max(1, round(wanted / BULK.texts_per_request))
    trial_count = min(BULK.texts_per_request, max(WARM_UP.texts_per_request, wanted // 2))
    graph = fastest_graph(trial_count)
    kind = "published" if graph == PUBLISHED_GRAPH else "optimized"
    print(f"The rivals on ONNX Runtime get the {kind} graph, which it ran faster", flush=True)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(Server(scratch / "store"))
        subprocess.check_output([ONNXD, "upload", FOLDER, "--server", server.grpc_address])
        folder = folder_for_rivals(scratch, graph)
        loops = {
            name: stack.enter_context(rivals.loop(library, folder, file))
            for name, library, file in (
                ("fastembed", "fastembed", graph),
                (ORACLE, "sentence_transformers", graph),
                ("ONNX Runtime loop", "onnx_runtime", graph),
                ("OpenVINO loop", "open_vino", PUBLISHED_GRAPH),
            )
        }
        with rivals.infinity(folder, rivals.INFINITY_SETTINGS) as trial:
            chosen = {
                load: fastest(rivals.INFINITY_SETTINGS, trial.embed, load, trial_count)
                for load in LOADS
            }
        for load, (title, _) in LOADS.items():
            print(f"all-MiniLM-L6-v2 in float32, sentences a second: {title}", flush=True)
            over_http = partial(embed_over_http, server.ports["http"], "minilm")
            contenders = {"onnxd": Contender(server.process, over_http)}
            for name, rival in loops.items():
                setting = fastest(rivals.loop_settings(load), rival.embed, load, trial_count)
                contenders[name] = Contender(rival.process, partial(rival.embed, setting), setting)
            # A new process, so that its memory is that of one model.
            with rivals.infinity(folder, [chosen[load]]) as infinity:
                embed = partial(infinity.embed, chosen[load])
                contenders["Infinity"] = Contender(infinity.process, embed, chosen[load])
                race(contenders, load, count, rounds)
