"""A server for one real model."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tests.support.server import ONNXD, Server


@contextlib.contextmanager
def uploaded(folder: Path, store: Path) -> Iterator[Server]:
    """Uploads the folder as a user would, and deletes the store's large copy afterwards."""
    with Server(store) as server:
        subprocess.run([ONNXD, "upload", folder, "--server", server.grpc_address], check=True)
        yield server
        server.delete(folder.name)
