"""Runs an image that buildah made, with no container engine, and reports its size and start-up.

    python -m tests.deploy.image IMAGE

The program runs in the image's own files, read-only, as its user and with its environment. It fails
unless the health check passes and an upload and an inference work.
"""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.deploy.tools import eventually, fetch, free_ports, run, running, upload_and_infer

MAX_MEGABYTES = 150
STARTS = 9
# The arguments are the root, the volume, the user and the command.
ENTER = """
    mount --bind "$1" "$1" && mkdir -p "$1/proc" "$1/dev" && mount -o remount,bind,ro "$1" &&
    mount --rbind /proc "$1/proc" && mount --rbind /dev "$1/dev" && mount --bind "$2" "$1/models" &&
    root=$1 user=$3 && shift 3 && exec "$0" --userspec="$user" "$root" "$@"
"""


@contextlib.contextmanager
def unpacked(image: str) -> Iterator[tuple[Path, Any]]:
    """The image's files and its configuration."""
    container = run("buildah", "from", "--pull-never", image).strip()
    try:
        config = json.loads(run("buildah", "inspect", container))["Docker"]["config"]
        yield Path(run("buildah", "mount", container).strip()), config
    finally:
        run("buildah", "rm", container)


def try_image(root: Path, config: Any, volume: Path) -> None:
    size = sum(path.lstat().st_size for path in root.rglob("*")) / 1e6
    print(f"Size, uncompressed: {size:.0f} MB")
    assert size <= MAX_MEGABYTES
    owner = (root / "models").stat()
    os.chown(volume, owner.st_uid, owner.st_gid)
    assert config["User"].split(":")[0] not in ("", "0", "root")

    enter = ["unshare", "--mount", "sh", "-c", ENTER, str(shutil.which("chroot"))]
    enter = [*enter, str(root), str(volume), config["User"]]
    environment = dict(entry.split("=", 1) for entry in config["Env"])
    assert environment["ONNXD_HOST"] == "0.0.0.0"
    http, grpc, metrics = free_ports(3)
    os.environ |= environment | {
        "ONNXD_HOST": "127.0.0.1",
        "ONNXD_HTTP_PORT": str(http),
        "ONNXD_GRPC_PORT": str(grpc),
        "ONNXD_METRICS_PORT": str(metrics),
        "PATH": f"{environment['PATH']}:{os.environ['PATH']}",
    }
    ready = f"http://127.0.0.1:{http}/v2/models/digits/ready"

    seconds = []
    for _ in range(STARTS):
        start = time.perf_counter()
        with running(*enter, *config["Cmd"], "--demo", stderr=subprocess.DEVNULL):
            eventually(lambda: fetch(ready), 30, pause=0.002)
            seconds.append(time.perf_counter() - start)
    print(f"Ready with the demo model: {statistics.median(seconds) * 1e3:.0f} ms (median)")

    with running(*enter, "tritonserver", "--demo"):
        eventually(lambda: fetch(ready), 30)
        address = f"127.0.0.1:{grpc}"
        run(*enter, *config["Healthcheck"]["Test"][1:])
        assert "seven" in upload_and_infer([*enter, "onnxd"], address, Path("/opt/onnxd/share"))
    print("The health check, an upload and an inference work.")


if __name__ == "__main__":
    os.environ["STORAGE_DRIVER"] = "vfs"
    with unpacked(sys.argv[1]) as (files, settings), tempfile.TemporaryDirectory() as folder:
        try_image(files, settings, Path(folder))
