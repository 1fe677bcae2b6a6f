"""Finds a checkpoint's shards by their names, as in model-00001-of-00003.safetensors, where it has no index."""

import re
from collections import defaultdict
from collections.abc import Iterable

from mxtile.formats import limits
from mxtile.system.errors import MxtileError

_SHARD = re.compile(r"(.*[-_.])(\d{1,9})(-of-(\d{1,9})\.safetensors)", re.ASCII)


def _complete(matches: list[re.Match[str]], where: object) -> list[str]:
    """The shards in order, with none missing. Most tools number them 1 to N; others 0 to N, or 0 to N - 1."""
    prefix, digits, suffix, count = matches[0].groups()
    by_number = {int(match[2]): match[0] for match in matches}
    last = limits.SHARDS.check(int(count), where) - (0 in by_number)
    if (missing := next((number for number in range(1, last + 1) if number not in by_number), None)) is not None:
        raise MxtileError(f"{where} lacks {prefix}{missing:0{len(digits)}}{suffix}. Download that shard")
    return [by_number[number] for number in sorted(by_number)]


def numbered_shards(names: Iterable[str], where: object, chosen: str | None = None) -> list[str]:
    """The one set of shards among `names`, or the set that holds `chosen`. It is empty if there is no such set."""
    by_pattern: dict[tuple[str, str], list[re.Match[str]]] = defaultdict(list)
    for match in filter(None, map(_SHARD.fullmatch, names)):
        by_pattern[match[1], match[3]].append(match)
    sets = [each for each in by_pattern.values() if chosen is None or any(match[0] == chosen for match in each)]
    # Another library's copy of the weights, such as Mistral's `consolidated`, may lie beside transformers'.
    sets = [each for each in sets if each[0][1].startswith("model")] or sets
    if len(sets) > 1:
        raise MxtileError(
            f"{where} holds several sets of shards ({sets[0][0][0]}, {sets[1][0][0]}), and no index that says which "
            "counts. Name a shard of the set to use"
        )
    return _complete(sets[0], where) if sets else []
