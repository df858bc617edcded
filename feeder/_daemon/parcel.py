"""A built batch, packed once on its worker for all who will be sent it."""

from typing import NamedTuple

from feeder._daemon.arena import Carver
from feeder._stream.stream import BuiltBatch
from feeder._wire.arrays import Bytes, encode_batch
from feeder._wire.messages import Built, Place


class Parcel(NamedTuple):
    header: Built  # without `id`, `seconds` and `loan`
    frames: list[Bytes]
    places: list[Place | None]  # of each frame in the arena
    is_shareable: bool


def pack(batch: BuiltBatch, carver: Carver) -> Parcel:
    header, frames = encode_batch(batch.ids, batch.values, batch.repeated, batch.order, carver)
    frames, places = map(list, zip(*map(carver.take_in, frames), strict=True))
    return Parcel(header, frames, places, not batch.has_stand_ins)
