import numpy as np
import pytest

from tests.support.nodes import WIDTHS, agrees, counting, fails, gives


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize(
    "pads", [[0, 1, 2, 0, 2, 1], [1, 7, 0, 0, 9, 0], [0, -1, 2, 1, 1, -1], [0] * 6]
)
def test_modes_crop_first_and_then_pad(mode, pads):
    x = counting(2, 3, 4)
    sides = np.reshape(pads, (2, 3)).T
    kept = x[
        tuple(slice(max(-a, 0), n - max(-b, 0)) for (a, b), n in zip(sides, x.shape, strict=True))
    ]
    gives(np.pad(kept, sides.clip(0), mode), "Pad", x, pads, mode=mode)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_every_width_is_filled(dtype):
    x = counting(2, 3, dtype=dtype)
    gives(
        np.concatenate([np.full((2, 1), x[0, 0], x.dtype), x], 1), "Pad", x, [1, 0], x[0, 0:1], [-1]
    )
    gives(
        np.where(np.tri(2, 3, dtype=bool), x, "" if dtype is str else dtype(0)), "Trilu", x, upper=0
    )


def test_constant_forms():
    agrees("Pad", counting(2, 2), opset=2, pads=[1, 0, 0, 2], value=1.5)
    gives(np.float16([0.5, 1]), "Pad", np.float16([1]), opset=1, paddings=[1, 0], value=0.5)
    gives([0.0, 0.0], "Pad", counting(0), [1, 1])
    gives([0.0, 0.0], "Pad", counting(3), [-5, 4])


def test_center_crop_pad():
    agrees("CenterCropPad", counting(5, 4, 3), [2, 7], axes=[0, -2])
    agrees("CenterCropPad", counting(5, 4), [8, 1])


@pytest.mark.parametrize("k", [-(2**63), -1, 0, 2, 2**63 - 1])
def test_trilu(k):
    x = counting(2, 3, 4)
    near = min(max(k, -9), 9)
    gives(np.triu(x, near), "Trilu", x, k)
    gives(np.tril(x, near), "Trilu", x, k, upper=0)


def test_faults_are_named():
    fails("must hold 4 numbers", "Pad", counting(2, 2), [1, 1])
    fails("remove more", "Pad", counting(2), [-2, -1])
    fails("beyond", "Pad", counting(2), [2**63 - 1, -(2**63)])
    fails("no element left", "Pad", counting(0), [1, 1], mode="edge")
    fails("rank 2 or more", "Trilu", counting(2))


def test_the_value_attribute_pads_only_real_numbers():
    for x in [["a"], np.complex64([1])]:
        fails("only real numbers", "Pad", x, opset=2, pads=[1, 1], value=1.0)
