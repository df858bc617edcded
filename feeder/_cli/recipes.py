"""`feeder recipes` lists or prints the built-in recipes."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from feeder._cli.terminal import print_line
from feeder._core.errors import SettingsError


def recipes(
    name: Annotated[
        str | None, Argument(help="The recipe to print. Without a name, all recipes are listed.")
    ] = None,
) -> None:
    """List the built-in recipes, or print one.

    A recipe is a ready-made set of batch fields and settings for one kind of model. Use this
    command to find a recipe, then set `recipe = "NAME"` in a stream of your config. You can also
    save a printed recipe to a file and edit it.
    """
    from feeder._config.recipes import built_in_recipes, read_toml
    from feeder._core.settings import suggest

    known = built_in_recipes()
    if name is None:
        width = max(map(len, known))
        for each, path in known.items():
            print_line(f"{each:{width}}  {_lines(path)[0].removeprefix('# ')}")
        return
    if name not in known:
        raise SettingsError(f"There is no built-in recipe `{name}`. {suggest(name, list(known))}")
    for line in _lines(known[name]):
        print_line(line)
    # The base recipes are printed as comments, so that the output can be saved as a recipe.
    while base := read_toml(known[name]).get("recipe"):
        print_line("")
        print_line(f"# ---- `{name}` builds on `{base}`: ----")
        for line in _lines(known[base]):
            print_line(f"# {line}".rstrip())
        name = base


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()
