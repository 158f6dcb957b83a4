"""Requests to generators over gRPC, whole and as streams."""

import json
import queue
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tests.support.server import Server, request, wait_until

STORY = "Tell me a story"


def place(server: Server, name: str, make: Callable[[Path], object]) -> Path:
    """Has `make` write a model's folder, which then appears in the store all at once.

    Returns once the model has loaded or failed to.
    """
    hidden = server.repository / f".{name}"
    make(hidden)
    folder = hidden.rename(server.repository / name)
    wait_until(lambda: any(each.state == "READY" or each.findings for each in server.models(name)))
    return folder


def generate(server: Server, model: str, prompt: str, max_tokens: int = 24, **options: Any) -> str:
    """`options` are those of the stock client's call."""
    settings = json.dumps({"max_tokens": max_tokens, "ignore_eos": True})
    texts = {"text_input": prompt, "sampling_parameters": settings}
    inputs = {name: np.array([text], object) for name, text in texts.items()}
    return server.infer(model, inputs, **options)["text_output"][0].decode()


class Stream:
    """A request on a ModelStreamInfer call of its own, which is cancelled on exit."""

    def __init__(self, server: Server, model: str, prompt: str = STORY, max_tokens: int = 8000):
        text = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
        message = request(
            "ModelStreamInfer",
            model_name=model,
            inputs=[text | {"contents": {"bytes_contents": [prompt.encode()]}}],
            parameters={
                "stream": {"bool_param": True},
                "ignore_eos": {"bool_param": True},
                "max_tokens": {"int64_param": max_tokens},
            },
        )
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._requests.put(message)
        self._call = server.rpc("ModelStreamInfer")(iter(self._requests.get, None))
        self.text = ""

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self._call.cancel()
        self._requests.put(None)

    def read(self) -> bool:
        """Adds one piece to `text`, and says whether more follow."""
        message = next(self._call)
        if message.error_message:
            raise RuntimeError(message.error_message)
        reply = message.infer_response
        self.text += reply.outputs[0].contents.bytes_contents[0].decode()
        return not reply.parameters["triton_final_response"].bool_param

    def finish(self) -> str:
        while self.read():
            pass
        return self.text
