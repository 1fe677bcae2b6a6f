import re
from pathlib import Path

from mxtile.recipes.planning.recipe import preset_names


def test_the_list(mxtile):
    result = mxtile("recipes", "--json").json()
    assert [recipe["name"] for recipe in result["recipes"]] == preset_names()
    (marked,) = (line for line in mxtile("recipes").out.splitlines() if "(default)" in line)
    assert marked.split()[0] == result["default"] == "mxfp6_m"


def test_a_printed_recipe_is_a_recipe_file(mxtile, tmp_path):
    (tmp_path / "mine.toml").write_text(mxtile("recipes", "nvfp4").out)
    mine = mxtile("recipes", tmp_path / "mine.toml", "--json").json()
    assert mine == mxtile("recipes", "nvfp4", "--json").json()
    assert mine["rules"][0] == {"match": "*", "format": "nvfp4", "optional": False}


def test_an_unknown_recipe(mxtile):
    outcome = mxtile("recipes", "fp5")
    assert outcome.status == 1 and "nvfp4" in outcome.err


def test_the_list_ends_with_the_readmes_guide(mxtile):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8").replace("`", "").lower()
    rows = [re.split(r"\s{2,}", line.lower()) for line in mxtile("recipes").out.splitlines()[-4:]]
    assert [len(row) for row in rows] == [4] * 4
    assert all(f"| {' | '.join(row)} |" in readme for row in rows)
