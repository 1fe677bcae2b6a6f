"""`mxtile recipes`."""

from typing import Annotated

import typer

from mxtile.cli import completion
from mxtile.cli.options import Json
from mxtile.cli.output import print_json, print_table, print_text

# The figures are those of docs/quality.md.
GUIDE_TITLE = "Which to choose, with the size and the KL divergence of SmolLM2-135M-Instruct (lower is better):"
GUIDE = (
    ("mxtile on a CPU or a GPU", "none", "117 MB", "0.011"),
    ("mxtile on a CPU, with less memory", "--recipe nvfp4 --layout cpu", "85 MB", "0.068"),
    ("ollama or llama.cpp", "--layout ggml", "146 MB", "0.0013"),
)


def command(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]",
            autocompletion=completion.recipes,
            help="A built-in recipe to print, or a .toml file to check.",
        ),
    ] = None,
    json: Json = False,
) -> None:
    """List the built-in recipes, or print one as TOML.

    \b
    Example:
      mxtile recipes nvfp4 > mine.toml
    """
    from mxtile.recipes.planning.recipe import DEFAULT_RECIPE, load_recipe, preset_names

    if name is not None:
        recipe = load_recipe(name)
        if json:
            print_json(recipe.table())
        else:
            print_text(recipe.toml().rstrip())
        return
    presets = [load_recipe(preset) for preset in preset_names()]
    if json:
        print_json({"default": DEFAULT_RECIPE, "recipes": [preset.table() for preset in presets]})
    else:
        rows = [(p.name, p.description + (" (default)" if p.name == DEFAULT_RECIPE else "")) for p in presets]
        print_table(("recipe", "description"), rows)
        print_text(f"\n{GUIDE_TITLE}")
        print_table(("for", "options of quantize", "size", "divergence"), GUIDE, right=(2, 3))
