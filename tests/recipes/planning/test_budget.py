import itertools
import re

import numpy as np
import pytest

from mxtile.formats.quant.table import MXFP6, NVFP4, Q8_0
from mxtile.recipes.planning.budget import Budget, parse_size
from mxtile.system.errors import MxtileError

OVERHEAD = 1000


def budget(weights, limit):
    options = {f"t{n}": {NVFP4: 18 * count, MXFP6: 25 * count, Q8_0: 34 * count} for n, count in enumerate(weights)}
    return Budget(options, limit, lambda chosen: OVERHEAD + sum(options[name][f] for name, f in chosen.items()))


@pytest.mark.parametrize("seed", range(8))
def test_the_choice_is_the_best_of_all_within_one_percent_under_the_limit(seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(100, 3000, 7).tolist()
    found = budget(weights, OVERHEAD + int(sum(weights) * rng.uniform(21, 31)))
    losses = {
        (name, f): rng.lognormal() / 4**rank for name, sizes in found.options.items() for rank, f in enumerate(sizes)
    }
    every = [dict(zip(found.options, picks, strict=True)) for picks in itertools.product(*found.options.values())]
    allowed = [chosen for chosen in every if 0.99 * found.limit <= found.measure(chosen) <= found.limit]
    assert found.choose(lambda *key: losses[key]) == min(allowed, key=lambda c: sum(map(losses.get, c.items())))


@pytest.mark.parametrize(
    ("limit", "named"), [(100, "19000 to 35000"), (40000, "19000 to 35000"), (30000, "26000 and 35000")]
)
def test_a_limit_out_of_reach_names_those_within_it(limit, named):
    with pytest.raises(MxtileError, match=f"cannot be reached.*{named}"):
        budget([1000], limit).check("it", str)
    for reachable in re.findall(r"\d+", named):
        budget([1000], int(reachable)).check("it", str)


def test_sizes_take_decimal_and_binary_units():
    sizes = {
        "123": 123,
        "800MB": 800_000_000,
        "4GiB": 4 << 30,
        " 1.5 gb": 1_500_000_000,
        "2k": 2000,
        "0.2433MB": 243_300,
    }
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("", "MB", "-1", "1,5GB", "4 gigs", "1e3", "nan"):
        with pytest.raises(ValueError, match="not a size"):
            parse_size(text)
