"""Runs onnxd's chat templates, sampler, JSON mask and text stream through generation_driver."""

import json
import subprocess
from collections.abc import Iterable

from tests.support.tokenizer import BUILD, Json


def ask(requests: Iterable[Json]) -> list[Json]:
    """The replies of one process. A request with `tokenizer` loads it for those that follow."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    output = subprocess.check_output([BUILD / "tests" / "generation_driver"], input=lines.encode())
    return [json.loads(line) for line in output.splitlines()]
