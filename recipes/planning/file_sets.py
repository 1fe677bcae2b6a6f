"""Turns repeated recipes and sizes into a request for each file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mxtile.recipes.planning.job import SAVE_FLAG, Request
from mxtile.recipes.planning.recipe import AUTO, load_recipe
from mxtile.system.errors import MxtileError


def _takes_any_size(name: str) -> bool:
    recipe = load_recipe(name)
    return not recipe.namesake and any(rule.format is AUTO for rule in recipe.rules)


def file_set(common: Request, recipes: Sequence[str], sizes: Sequence[int], bits: Sequence[float]) -> list[Request]:
    """The requests, in the order of the recipes. If there are several, `common.output` is their folder.

    Among several recipes, the targets apply only to those that have no size of their own, such as `stock`.
    """
    recipes, targets = (
        list(dict.fromkeys(recipes)),
        [replace(common, size=s, suffix=f"-{s / 1e6:.12g}MB") for s in dict.fromkeys(sizes)],
    )
    targets += [replace(common, bpw=bpw, suffix=f"-{bpw:.12g}bpw") for bpw in dict.fromkeys(bits)]
    sized = [name for name in recipes if len(recipes) == 1 or _takes_any_size(name)]
    if recipes and targets and not sized:
        raise MxtileError(
            "each of these recipes has a size of its own. Add --recipe stock or mixed for --size or --bpw"
        )
    requests = [
        replace(r, recipe=name) for name in recipes for r in (targets if targets and name in sized else [common])
    ]
    if len(requests := requests or targets or [common]) == 1:
        return [replace(requests[0], suffix="")]
    if common.save_recipe:
        raise MxtileError(
            f"{SAVE_FLAG} is for a single file. Each file holds its recipe, which `mxtile inspect --json` shows"
        )
    folder = common.output or Path()
    if not folder.is_dir() and (folder.exists() or folder.suffix == ".gguf"):
        raise MxtileError(f"-o {folder} should be a folder, as there are {len(requests)} files to write")
    return [replace(request, output=None, folder=folder) for request in requests]
