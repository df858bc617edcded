from pathlib import Path
from typing import Annotated

from typer import Option

from feeder._cli.configs import open_config
from feeder._cli.options import CONFIG, ConfigFile, Stream, WorldSize
from feeder._cli.terminal import counted, progress_bar, say, say_examples
from feeder._core.errors import SettingsError


def show(
    config: ConfigFile = CONFIG,
    stream: Stream = None,
    step: Annotated[int, Option(min=0, help="The step, counted from 0.")] = 0,
    epoch: Annotated[int, Option(min=0, max=2**32 - 1, help="The epoch, counted from 0.")] = 0,
    rank: Annotated[int, Option(min=0, help="Whose batch of that step.")] = 0,
    world_size: WorldSize = 1,
    ids: Annotated[
        list[str] | None, Option(metavar="ID,ID", help="These clips, in place of a step.")
    ] = None,
    output: Annotated[Path, Option(help="The page to write.")] = Path("batch.html"),
) -> None:
    """Write an HTML page of one real batch: its features and padding, text, and audio to play."""
    from feeder._tools.show.page import render, rows_shown
    from feeder._tools.show.preview import Step, open_stream, preview_ids, preview_step

    if ids and (step or epoch or rank or world_size > 1):
        raise SettingsError(
            "--ids names the clips itself. Leave it out, or leave out --step, --epoch, --rank "
            "and --world-size."
        )
    if rank >= world_size:
        raise SettingsError(f"--rank {rank} needs a --world-size of at least {rank + 1}.")
    # The page replaces an earlier one, but a slip must not cost a config or a manifest.
    if output.suffix.lower() not in (".html", ".htm"):
        raise SettingsError(f"--output {output} is not a page. Give a name that ends in .html.")

    served = open_stream(open_config(config), stream, progress_bar)
    address = Step(step, epoch, rank, world_size)
    preview = preview_ids(served, ids) if ids else preview_step(served, address)
    heard = rows_shown(preview)
    page = render(preview, heard)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(page.encode())

    rows = preview.batch.ids
    say(f"Stream `{served.config.name}`, {preview.place}: {counted(len(rows), 'row')}")
    cells = (
        (id, preview.cell(row, "speaker"), preview.cell(row, "text")) for row, id in enumerate(rows)
    )
    say_examples(["  ".join(each).rstrip() for each in cells])
    shown = len(heard)
    part = f", with the first {counted(shown, 'row')}" if shown < len(rows) else ""
    say(f"Wrote {output}{part}. Open it in a browser: {output.absolute().as_uri()}")
