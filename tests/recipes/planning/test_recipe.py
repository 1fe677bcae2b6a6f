import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxtile.formats.quant.table import MXFP6, NVFP4, Q8_0
from mxtile.recipes.planning.namesakes import NAMESAKES
from mxtile.recipes.planning.recipe import Recipe, Rule, load_recipe, preset_names
from mxtile.system.errors import MxtileError

RULE = '[[rules]]\nmatch = "*"\nformat = "nvfp4"\n'


def test_presets_load_under_their_own_names_with_the_default_first():
    assert preset_names() == [
        "mxfp6_m",
        *sorted(["bf16", "keep", "mixed", "mxfp4", "mxfp6", "mxfp8", "nvfp4", "q8_0", "stock", *NAMESAKES]),
    ]
    for name in preset_names():
        recipe = load_recipe(name)
        assert (recipe.name, recipe.rules[0].format_name) == (
            name,
            "auto" if recipe.choices else {"mixed": "auto", "mxfp6_m": "mxfp6"}.get(name, name),
        )


@given(description=st.text(), match=st.text(min_size=1).map(lambda text: f"*{text}*"), optional=st.booleans())
def test_toml_loads_as_the_same_recipe(tmp_path_factory, description, match, optional):
    recipe = Recipe("mine", description, (Rule("*", NVFP4), Rule(match, Q8_0, optional)))
    path = tmp_path_factory.getbasetemp() / "round-trip.toml"
    path.write_text(recipe.toml(), "utf-8")
    assert load_recipe(str(path)) == recipe


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "mine.toml").write_text(RULE, encoding, newline="\r\n")
    assert load_recipe(str(tmp_path / "mine.toml")) == Recipe("mine", "", (Rule("*", NVFP4),))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (RULE.replace("format", "fromat"), "rule 1: unknown key 'fromat' .did you mean format"),
        (RULE.replace("rules", "rule"), "unknown key 'rule' .did you mean rules"),
        (RULE.replace("nvfp4", "nvfp5"), "no format 'nvfp5'. Choose one of mxfp6"),
        (RULE + '[[rules]]\nmatch = "x"', "rule 2: format is missing"),
        (RULE + 'optional = "yes"', "optional should be true or false"),
        ('rules = ["*"]', "rule 1 should be a table"),
        ("", "rules is missing"),
        ("[[rules]\n", "not valid TOML.*line 1"),
    ],
)
def test_mistakes_in_a_file_are_named(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(MxtileError, match=f"mine.toml.*{cause}"):
        load_recipe(str(tmp_path / "mine.toml"))


def test_unknown_recipes():
    with pytest.raises(MxtileError, match=r"no recipe 'mxfp7'.*mxfp6"):
        load_recipe("mxfp7")
    with pytest.raises(MxtileError, match=r"absent\.toml"):
        load_recipe("absent.toml")


def test_overrides_follow_the_rules():
    recipe = load_recipe("nvfp4").with_overrides(["*down* = MXFP6"])
    assert recipe.rules == (*load_recipe("nvfp4").rules, Rule("*down*", MXFP6))
    for wrong, cause in [("mxfp6", "GLOB=FORMAT"), ("=mxfp6", "GLOB=FORMAT"), ("*=q4", "no format 'q4'")]:
        with pytest.raises(MxtileError, match=cause):
            recipe.with_overrides([wrong])


def test_a_recipe_may_give_auto_its_target(tmp_path):
    rules = '[[rules]]\nmatch = "*"\nformat = "Auto"\n'
    (path := tmp_path / "mine.toml").write_text(f"bpw = 6\n{rules}")
    path.write_text(load_recipe(str(path)).toml())
    assert (load_recipe(str(path)).bpw, load_recipe(str(path)).rules[0].format_name) == (6, "auto")
    for wrong in ("0", "nan", "99", "true", '"6"'):
        path.write_text(f"bpw = {wrong}\n{rules}")
        with pytest.raises(MxtileError, match="bpw should be"):
            load_recipe(str(path))


@pytest.mark.parametrize(
    ("top", "rule", "cause"),
    [
        ("", 'format = "mxfp6"\nlift = "q8_0"', "lift_share should be above 0"),
        ("lift_share = 4", 'format = "mxfp6"\nlift = "q8_0"', "at most 1"),
        ("lift_share = 0.1", 'format = "mxfp6"\nlift = "nvfp4"', "more bits"),
        ("lift_share = 0.1", 'format = "auto"\nlift = "q8_0"', "block format"),
        ("lift_share = 0.1", 'format = "mxfp6"\nlower = "nvfp4"', "needs lift"),
    ],
)
def test_a_lift_that_makes_no_sense_is_refused(tmp_path, top, rule, cause):
    (path := tmp_path / "a.toml").write_text(f'{top}\n[[rules]]\nmatch = "*"\n{rule}')
    with pytest.raises(MxtileError, match=cause):
        load_recipe(str(path))


def test_the_default_recipe_loads_from_its_own_text(tmp_path):
    (path := tmp_path / "a.toml").write_text((recipe := load_recipe("mxfp6_m")).toml())
    assert load_recipe(str(path)) == recipe
    assert (recipe.rules[0].lift.name, recipe.rules[0].lower.name) == ("q8_0", "nvfp4")
