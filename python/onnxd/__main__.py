"""The `onnxd` command, and `python -m onnxd`."""

import os
import signal
import sys
from typing import NoReturn

from onnxd._program import program_path


def main() -> NoReturn:
    """Becomes the program, so that signals and the exit code need no forwarding."""
    # Python ignores these signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        program = program_path()
        os.execv(program, [str(program), *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"onnxd: {error}")


if __name__ == "__main__":
    main()
