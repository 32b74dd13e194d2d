import functools
import random

import pytest

from knobs.backends.bisect.search import smallest


def search(count, fails):
    trial = functools.cache(fails)
    return smallest(range(count), lambda some: trial(frozenset(some))), trial.cache_info().currsize


@pytest.mark.parametrize(("cause", "most"), [({0}, 8), ({99}, 8), ({17, 80}, 19), ({3, 50, 51}, 32)])
def test_trials_grow_with_the_logarithm(cause, most):
    found, trials = search(100, lambda some: cause <= some)
    assert set(found) == cause and trials <= most


def test_the_smallest_of_several_causes_is_found():
    rng = random.Random(0)
    for _ in range(300):
        causes = [set(rng.sample(range(12), rng.randint(1, 4))) for _ in range(rng.randint(1, 4))]
        found, _ = search(12, lambda some, causes=causes: any(cause <= some for cause in causes))
        assert set(found) in causes and len(found) == min(map(len, causes))


def test_items_that_hide_the_failure_unless_together_are_not_blamed():
    assert search(6, lambda some: 2 in some and (0 in some) == (4 in some))[0] == [2]
