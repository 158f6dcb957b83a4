import numpy as np
import pytest

from tests.support.nodes import WIDTHS, agrees, counting, fails, gives


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_every_width_and_axis(dtype, axis):
    x = counting(3, 4, 5, dtype=dtype)
    for indices in [-1, [1], [], np.int32([[0, -3], [2, 2]])]:
        gives(x.take(indices, axis), "Gather", x, indices, axis=axis)
    gives(x.compress([True, False, True], axis), "Compress", x, [True, False, True], axis=axis)
    indices = np.random.default_rng(0).integers(-3, 3, x.shape)
    gives(np.take_along_axis(x, indices, axis), "GatherElements", x, indices, axis=axis)


def test_work_is_shared_between_threads():
    x = counting(3, 50, 700)
    indices = np.random.default_rng(0).integers(0, 50, 77)
    gives(x[:, indices], "Gather", x, indices, axis=1)


def test_indices_may_cover_part_of_the_data():
    agrees("GatherElements", counting(3, 4, 5), np.ones((2, 6, 3), np.int32), axis=1)


def test_gather_nd():
    x = counting(2, 3, 4)
    agrees("GatherND", x, [[1, -1], [0, 0]])
    agrees("GatherND", x, [[[2, 3]], [[0, -4]]], batch_dims=1)
    agrees("GatherND", counting(2, 2, dtype=str), [1, 0])
    gives(np.stack([x, x]), "GatherND", x, np.zeros((2, 0), np.int64))


def test_compress_flattens_without_an_axis():
    agrees("Compress", counting(2, 3), [False, True, False, True])
    agrees("Compress", counting(2, 3), [False])


def test_an_index_out_of_range_is_named_with_the_range():
    x = counting(3, 4)
    fails(r"index 4 is out of range: expected \[-4, 3\] for axis 1", "Gather", x, [0, 4], axis=1)
    fails(f"index {-(2**63)} ", "Gather", x, -(2**63))
    fails("axis 0 is empty", "Gather", counting(0, 4), [0])
    fails(r"index -4 .*\[-3, 2\]", "GatherElements", x, [[-4]])
    fails(r"index 4 .* axis 1", "GatherND", x, [[2, 4]])
    fails("position 3", "Compress", x, [True] * 4, axis=0)


def test_shapes_that_do_not_fit_are_named():
    x = counting(3, 4)
    fails("size 4 at most", "GatherElements", x, np.zeros((1, 5), np.int64))
    fails("2 coordinates at most", "GatherND", x, [0, 0, 0])
    fails("batch axis 0", "GatherND", x, [[0]], batch_dims=1)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_elements_are_gathered_in_pieces(axis):
    x = counting(9, 50, 91)
    indices = np.random.default_rng(0).integers(-9, 9, x.shape)
    gives(np.take_along_axis(x, indices, axis), "GatherElements", x, indices, axis=axis)
    indices.flat[[5000, 40000]] = -(2**63), 99
    fails("element 5000 of the indices", "GatherElements", x, indices, axis=axis)
