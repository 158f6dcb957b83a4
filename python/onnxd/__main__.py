"""`python -m onnxd` is the `onnxd` command."""

from _onnxd_command import main
from onnxd._program import program_path

if __name__ == "__main__":
    main(str(program_path()))
