"""Where `scripts/install-deps.sh` puts other projects' programs."""

import os
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxd"
KSERVE_PYTHON = CACHE / "venv-clients" / "bin" / "python"
GRPCURL = CACHE / "env-clients" / "bin" / "grpcurl"
PROMTOOL = CACHE / "env-deploy" / "bin" / "promtool"

_SYSTEM = CACHE / "env-clients" / "x86_64-conda-linux-gnu" / "sysroot" / "lib64"
PERF_ANALYZER = [
    _SYSTEM / "ld-linux-x86-64.so.2",
    "--library-path",
    f"{_SYSTEM}:{CACHE / 'env-clients' / 'lib'}",
    CACHE / "perf-analyzer" / "perf_analyzer" / "bin" / "perf_analyzer",
]
