import itertools

import numpy as np
import pytest

from tests.support.nodes import WIDTHS, agrees, counting, fails, gives


@pytest.mark.parametrize("dtype", WIDTHS)
def test_every_width_is_moved(dtype):
    x = counting(2, 1, 5, dtype=dtype)
    for permutation in itertools.permutations(range(3)):
        gives(x.transpose(permutation), "Transpose", x, perm=permutation)
    gives(x.T, "Transpose", x)
    gives(np.broadcast_to(x, (2, 2, 3, 5)), "Expand", x, [2, 1, 3, 1])
    gives(np.tile(x, (2, 3, 2)), "Tile", x, [2, 3, 2])
    gives(np.tile(x, (1, 0, 1)), "Tile", x, [1, 0, 1])


def test_first_opset_tiles_one_axis():
    gives(np.tile(counting(2, 3), (1, 2)), "Tile", counting(2, 3), 2.0, 1.0, opset=1)


def test_blocks():
    agrees("SpaceToDepth", counting(2, 3, 4, 6), blocksize=2)
    for mode in ["DCR", "CRD"]:
        agrees("DepthToSpace", counting(2, 18, 2, 5), blocksize=3, mode=mode)


def test_reverse_sequence():
    agrees("ReverseSequence", counting(4, 3, 2, dtype=str), [4, 1, 2])
    agrees("ReverseSequence", counting(3, 4), [4, 1, 3], batch_axis=0, time_axis=1)


def test_faults_are_named():
    x = counting(2, 3)
    fails("each of 0 to 1 once", "Transpose", x, perm=[0, 0])
    fails("2 axes", "Transpose", x, perm=[2, 0, 1])
    fails("broadcast", "Expand", x, [5, 3])
    fails("negative", "Expand", x, [-1, 3])
    fails("too large", "Expand", x, [2**40, 2**40, 1, 1])
    fails("too large", "Tile", x, [2**62, 1])
    fails("each of the input's 2 axes", "Tile", x, [2])
    fails("multiple of 4", "DepthToSpace", counting(1, 6, 1, 1), blocksize=2)
    fails("blocksize", "SpaceToDepth", counting(1, 1, 2, 2), blocksize=0)
    fails("from 0 to 2, but element 1 is 3", "ReverseSequence", x, [1, 3, 1])


def test_repeated_text_counts_against_the_memory_budget():
    fails("memory", "Expand", ["x" * 2**22], [2**18])
