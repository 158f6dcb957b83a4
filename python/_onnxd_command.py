"""The `onnxd` command. It is outside the package, whose import would load NumPy and the engine."""

import os
import signal
import sys

BUNDLED = os.path.join(os.path.dirname(__file__), "onnxd", "_native", "bin", "onnxd")


def main(program: str = BUNDLED) -> None:
    """Becomes the program, so that signals and the exit code need no forwarding."""
    # Python ignores these signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, [program, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"onnxd: cannot run {program}: {error.strerror}")
