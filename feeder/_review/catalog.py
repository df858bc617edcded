"""The daemon's catalog, but a stream that cannot be served does not stop the others."""

import numpy as np

from feeder._batch.kinds import Tokens
from feeder._errors import FeederError
from feeder._stream.catalog import Catalog
from feeder._stream.clips import StreamClips
from feeder._stream.config import StreamConfig
from feeder._stream.membership import LeftOut, _rules
from feeder._stream.stream import Stream
from feeder._wire.address import Epoch


class LenientCatalog(Catalog):
    """Each stream is in `latest` or in `failures`."""

    def survey(self, verify: bool = False) -> None:
        streams = self.config.streams.values()
        used = dict.fromkeys(name for stream in streams for name in stream.settings.corpora)
        self.indexes = {name: self._index(name, verify) for name in used}
        self.failures: dict[str, FeederError] = {}
        # In the daemon's order, so that dev claims the same clips.
        for stream in sorted(streams, key=lambda stream: stream.settings.split != "dev"):
            try:
                self.latest[stream.name] = self._assemble(stream, self.indexes)
            except FeederError as error:
                self.failures[stream.name] = error

    def stream(self, name: str) -> Stream:
        if name in self.failures:
            raise self.failures[name]
        return self.latest[name]

    def refusals(self, config: StreamConfig) -> tuple[StreamClips, list[LeftOut]] | None:
        """What a failed stream's rules leave out; None if it failed before they could apply."""
        settings, split = config.settings, self.config.split
        tokenizer = self._tokenizers[settings.text_function] if config.builder.has(Tokens) else None
        try:
            table = StreamClips(
                [self._source(name, self.indexes, tokenizer) for name in settings.corpora],
                self._symbols(config, self.indexes) if tokenizer else [],
                self._speakers(config, self.indexes),
            )
            rules = list(_rules(table, config))
        except FeederError:
            return None
        side = np.ones(len(table), dtype=bool)
        if settings.split:
            side = split.in_dev(table.hashes(split.by)) == (settings.split == "dev")
        return table, [
            LeftOut(cause, np.flatnonzero(refused & side), detail)
            for cause, refused, detail in rules
        ]


def epoch_of(stream: Stream, number: int, world_size: int) -> Epoch:
    """The epoch that a trainer asks for when it overrides nothing."""
    settings = stream.config.settings
    return Epoch(stream.edition, settings.seed, number, settings.layout(world_size))
