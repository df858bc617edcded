"""What is measured. `feeder bench --json` prints these as they are."""

from typing import Literal

from msgspec import Struct

MEGABYTE = 2**20

Transport = Literal["memory", "socket"]


class Trial(Struct, frozen=True, kw_only=True):
    workers: int
    transport: Transport
    encrypted: bool
    seconds: float
    batches: int
    batches_per_second: float
    audio_seconds_per_second: float
    mb_per_second: float
    worker_load: float
    stage_seconds: dict[str, float]  # for one batch
    first_reads: float  # the share of its clips that this command had not read before
    disk_mb: float | None  # read past the page cache; None where the system does not tell
    unreadable_clips: int


class Measurement(Struct, frozen=True, kw_only=True):
    stream: str
    clips: int
    audio_seconds: float
    cores: int
    host_load: float | None  # the load average at the start, for each of the host's cores
    mb_per_batch: float
    largest_batch_mb: float
    epochs_read: float
    stored: dict[str, float]  # for each stored field, the share of clips held at the start
    trials: list[Trial]
