"""What a daemon logs about a stream as it starts."""

import itertools
import logging

from feeder._stream.stream import Stream

log = logging.getLogger("feeder")

_EXAMPLES = 5


def log_summary(stream: Stream) -> None:
    name, table, membership = stream.config.name, stream.table, stream.membership
    counts = membership.counts(table)
    causes = "".join(f"\n  {count:,} {cause}" for cause, count in counts.most_common())
    examples = [
        f"\n  {clip.file}:{clip.line}: {clip.cause}"
        for clip in itertools.islice(stream.left_out(), _EXAMPLES)
    ]
    if len(examples) < counts.total():
        examples.append("\n  ... `feeder check --items` lists them all")
    log.log(
        logging.WARNING if counts else logging.INFO,
        "Stream `%s` uses %s clips (%.2f hours) and leaves out %s%s%s",
        *(name, f"{len(membership.clips):,}", stream.total_seconds / 3600, f"{counts.total():,}"),
        *(causes, "".join(examples)),
    )
    for cause, clips in membership.not_chosen.items():
        log.info("Stream `%s` does not ask for %s clips %s", name, f"{len(clips):,}", cause)
    for warning in membership.warnings:
        log.warning("Stream `%s`: %s", name, warning)
    layout = stream.config.settings.layout()
    if len(too_long := stream.too_long(layout)):
        log.warning(
            "Stream `%s`: %s clips are longer than batch_seconds = %g and are left out, such as %r",
            *(name, f"{len(too_long):,}", layout.batch_seconds, table.id(too_long[0])),
        )
