import numpy as np
import pytest

from tests.support import engine
from tests.support.one_node import normal, run_node
from tests.support.oracle import assert_same


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd, bhkd -> bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ji", [(2, 3)]),
        ("ii", [(4, 4)]),
        ("iij->ji", [(4, 4, 2)]),
        ("ij,kl->", [(2, 3), (4, 5)]),
        ("i,j", [(2,), (3,)]),
        (",i->i", [(), (3,)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...,i...->...", [(3, 2), (3, 1)]),
        ("ab,bc,cd,b->da", [(2, 3), (3, 4), (4, 5), (3,)]),
        ("aB,Ba->B", [(2, 3), (3, 2)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_equations_mean_what_they_do_in_numpy(equation, shapes, dtype):
    operands = [normal(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]
    assert_same(run_node("Einsum", *operands, equation=equation), np.einsum(equation, *operands))


@pytest.mark.parametrize(
    ("equation", "reason"),
    [
        ("ij,jk", "2 terms for 1 input"),
        ("i.j", "terms of letters"),
        ("ij->k", "one that no input has"),
        ("ij->ii", "letter twice"),
        ("ijk", "has 2 axes"),
        ("ii", "has size 2 elsewhere"),
    ],
)
def test_bad_equations_are_refused(equation, reason):
    with pytest.raises(engine.Refused, match=reason):
        run_node("Einsum", normal(2, 3), equation=equation)
