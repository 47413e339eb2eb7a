"""What is proven of sizes holds for numbers."""

import numpy as np
import pytest

from onnx_sdpa_fuse.symbolic import sizes
from tests.support import evaluate


@pytest.mark.parametrize("seed", range(200))
def test_proofs_of_order_hold_for_numbers(seed):
    random = np.random.default_rng(seed)
    symbols = [sizes.Symbol(name, lowest) for name, lowest in (("a", 1), ("b", 1), ("p", 0))]
    pool = [*map(sizes.of, symbols), 1, 2, 48]
    for _ in range(6):
        first, second = (pool[at] for at in random.integers(len(pool), size=2))
        made = [
            first + second,
            first - second,
            first * second,
            sizes.derive("floor", first * first, 3) if sizes.at_most(0, first) else 0,
        ]
        made += [8 * sizes.derive("floor", first + 7, 8) if sizes.at_most(0, first) else 0]
        made += [sizes.derive(each, first, second) for each in ("min", "max")]
        pool.append(made[random.integers(len(made))])
    proven = [(small, large) for small in pool for large in pool if sizes.at_most(small, large)]
    for _ in range(10):
        numbers = {each: each.lowest + int(random.choice([0, 1, 5, 60])) for each in symbols}
        assert all(evaluate(large - small, numbers.get) >= 0 for small, large in proven)


def test_a_broadcast_is_not_proven_to_hold_a_row_if_one_side_may_be_empty():
    rows, others = (sizes.of(sizes.Symbol(name)) for name in "ab")
    assert sizes.at_most(1, sizes.derive("broadcast", rows, others))
    assert not sizes.at_most(1, sizes.derive("broadcast", rows, others - 1))
    assert sizes.at_most(1, sizes.derive("broadcast", rows, sizes.derive("floor", others, 2)))
