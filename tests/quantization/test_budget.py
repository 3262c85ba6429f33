from itertools import combinations

import numpy as np
import pytest

from qtool.quantization.budget import Movable, Search


def layer(name, macs, noise):
    return Movable(str(name), "static", int(macs), int(macs), noise, 0.0, False)


def search(layers, allowed, true_noises=None, least_share=None):
    """Returns the moves and the number of different trials."""
    noises, tried = true_noises or {x.name: x.noise for x in layers}, set()

    def holds(moves):
        tried.add(frozenset(moves.items()))
        return sum(noise for name, noise in noises.items() if name not in moves) <= allowed

    return Search(layers, holds, least_share).run(), len(tried)


@pytest.mark.parametrize("seed", range(5))
def test_the_work_moved_is_near_the_least_possible(seed):
    rng = np.random.default_rng(seed)
    layers = [layer(i, rng.integers(10, 100), rng.lognormal(0, 1.5)) for i in range(11)]
    allowed = 0.35 * sum(x.noise for x in layers)
    least = min(
        sum(x.macs for x in layers if x not in kept)
        for count in range(len(layers))
        for kept in combinations(layers, count)
        if sum(x.noise for x in kept) <= allowed
    )
    moves, _ = search(layers, allowed)
    assert sum(x.noise for x in layers if x.name not in moves) <= allowed
    assert sum(x.macs for x in layers if x.name in moves) <= 1.15 * least


def test_many_layers_take_few_trials():
    rng = np.random.default_rng(0)
    layers = [layer(i, rng.integers(10, 1000), rng.lognormal(0, 2)) for i in range(300)]
    moves, trials = search(layers, 0.2 * sum(x.noise for x in layers))
    assert len(moves) > 10
    assert trials <= 10


def test_cheap_layers_do_not_ride_along_with_the_culprit():
    layers = [layer("culprit", 10_000, 100), *(layer(i, 1, 0.1) for i in range(20))]
    assert search(layers, 5)[0] == {"culprit": "float"}


def test_a_layer_that_only_seemed_guilty_is_returned():
    layers = [layer("seeming", 10, 9), layer("guilty", 20, 8), layer("rest", 100, 1)]
    moves, _ = search(layers, 2, {"seeming": 0.1, "guilty": 8, "rest": 1})
    assert list(moves) == ["guilty"]


def test_most_of_the_work_stays_in_int8_unless_the_user_allows_less():
    layers = [layer(i, 10, 1) for i in range(10)]
    assert search(layers, 3)[0] is None
    assert len(search(layers, 3, least_share=0.25)[0]) == 7
