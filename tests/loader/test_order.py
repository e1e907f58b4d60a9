"""A seed gives the same pass in every release."""

import numpy as np
import pytest


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        (10, [[1, 7, 9, 6, 5, 0, 3, 2], [6, 2, 4, 8, 7, 0, 5, 1]]),
        (1000, [[266, 506, 185, 864, 161, 577, 364, 541], [497, 444, 150, 61, 844, 609, 27, 229]]),
    ],
)
def test_a_seed_fixes_the_first_batch_of_each_pass(new, count, expected):
    buffer = new()
    buffer.extend(x=np.arange(count))
    loader = buffer.loader(8, seed=0)
    assert [next(iter(loader)).ids.tolist() for _ in range(2)] == expected
