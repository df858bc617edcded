"""`feeder show` writes one batch as an HTML page."""

from pathlib import Path
from typing import Annotated

from typer import Option

from feeder._cli.configs import open_config
from feeder._cli.options import DEFAULT_CONFIG, ConfigArgument, StreamOption, WorldSizeOption
from feeder._cli.terminal import format_count, print_examples, print_line, progress_bar
from feeder._core.errors import SettingsError


def show(
    config: ConfigArgument = DEFAULT_CONFIG,
    stream: StreamOption = None,
    step: Annotated[int, Option(min=0, help="The step to show, counted from 0.")] = 0,
    epoch: Annotated[
        int, Option(min=0, max=2**32 - 1, help="The epoch to show, counted from 0.")
    ] = 0,
    rank: Annotated[int, Option(min=0, help="The rank whose batch is shown, counted from 0.")] = 0,
    world_size: WorldSizeOption = 1,
    ids: Annotated[
        list[str] | None,
        Option(
            metavar="ID,ID", help="Show the clips with these ids instead of the batch of a step."
        ),
    ] = None,
    output: Annotated[Path, Option(help="The HTML file to write.")] = Path("batch.html"),
) -> None:
    """Write one batch as an HTML page that you can look at and listen to.

    Use this command to see what the model will receive. The page shows the features, the padding
    and the text of each clip, and plays its audio. No daemon has to be running.
    """
    from feeder._tools.show.page import audio_of_shown_rows, render_page
    from feeder._tools.show.preview import preview_ids, preview_step
    from feeder._tools.stream_option import open_stream

    if ids and (step or epoch or rank or world_size > 1):
        raise SettingsError(
            "--ids cannot be combined with --step, --epoch, --rank or --world-size. Choose the "
            "batch either by its clips or by its step."
        )
    if rank >= world_size:
        raise SettingsError(f"--rank {rank} needs a --world-size of at least {rank + 1}.")
    # The page replaces an earlier one, but a typing error must not overwrite a config or manifest.
    if output.suffix.lower() not in (".html", ".htm"):
        raise SettingsError(
            f"--output {output} is not an HTML file. Give a name that ends in .html."
        )

    opened = open_stream(open_config(config), stream, progress_bar)
    if ids:
        preview = preview_ids(opened, ids)
    else:
        preview = preview_step(opened, epoch=epoch, step=step, rank=rank, world_size=world_size)
    audio_rows = audio_of_shown_rows(preview)
    page = render_page(preview, audio_rows)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(page.encode())

    rows = preview.batch.ids
    print_line(f"Stream `{opened.config.name}`, {preview.title}: {preview.describe_rows()}")
    cells = (
        (id, preview.cell(row, "speaker"), preview.cell(row, "text")) for row, id in enumerate(rows)
    )
    print_examples(["  ".join(each).rstrip() for each in cells])
    shown = len(audio_rows)
    part = f", with the first {format_count(shown, 'row')}" if shown < len(rows) else ""
    print_line(f"Wrote {output}{part}. Open it in a browser: {output.absolute().as_uri()}")
