"""DynamicTimeWarping."""

import numpy as np
import pytest

from tests.support import nodes
from tests.support.one_node import normal


@pytest.mark.parametrize(
    "costs",
    [normal(7, 30), normal(1, 9, 4), normal(1, 5), normal(5, 1), np.rint(normal(12, 12))],
)
def test_the_cheapest_path(costs):
    nodes.agrees("DynamicTimeWarping", costs, domain="com.microsoft")


def test_there_is_only_one_matrix():
    nodes.fails(r"\[1,M,N\]", "DynamicTimeWarping", normal(2, 3, 4), domain="com.microsoft")
