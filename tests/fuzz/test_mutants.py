import subprocess
import sys
from pathlib import Path


def test_no_mutant_crashes_hangs_or_ends_in_an_internal_error():
    result = subprocess.run(
        [sys.executable, "-m", "tests.fuzz.mutate", "0", "10000"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.stdout.endswith("10000 passed, 0 failed\n"), result.stdout + result.stderr
