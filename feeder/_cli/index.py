"""`feeder index` builds the indexes of a config's corpora, and stores them for other nodes."""

import signal
import time
from functools import partial
from typing import Annotated

from typer import Exit, Option

from feeder._cli.configs import open_config
from feeder._cli.options import DEFAULT_CONFIG, ConfigArgument
from feeder._cli.terminal import format_count, print_line, progress_bar, stderr_console


def index(
    config: ConfigArgument = DEFAULT_CONFIG,
    ray: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Index the shards in parallel on the Ray cluster at this address, or `auto`.",
        ),
    ] = None,
) -> None:
    """Build the index of each corpus before training.

    An index lists the clips of a corpus and their lengths. A daemon builds a missing index when it
    starts, so this command is optional. Use it for a large or remote corpus. If the corpus has an
    `index` setting, the index is saved there, and other hosts read it instead of scanning the
    corpus again.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    from feeder._cluster.index import run_on_ray
    from feeder._stream.catalog import index_corpus

    settings = open_config(config)
    settings.use_disk_cache()
    run_shards = partial(run_on_ray, ray) if ray else None
    for name, corpus in settings.corpora.items():
        began = time.monotonic()
        try:
            found = index_corpus(settings, name, progress_bar, run_shards, verify=True, share=True)
        except KeyboardInterrupt:
            stderr_console.print("Stopped. The next run continues with the remaining shards.")
            raise Exit(130) from None
        print_line(
            f"`{name}`: {format_count(len(found), 'clip')}, and {len(found.skipped):,} left out, "
            f"in {time.monotonic() - began:,.1f} s. "
            f"The index is in {corpus.index or found.folder.parent}"
        )
