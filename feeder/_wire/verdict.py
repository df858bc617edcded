"""A trainer's waiting, in plain words. `loader.stats()` and `feeder status` say the same."""

NOTABLE_WAITING = 0.05

_MORE_WORKERS = "raise `workers` under [server], with `prefetch` at least as high, or add a replica"
_ADVICE = {
    "disk": ("the disk", f"Move the corpus to a faster disk, or {_MORE_WORKERS}."),
    "decoding": ("decoding audio", f"Keep it as WAV at the stream's rate, or {_MORE_WORKERS}."),
    "features": ("computing features", f"To build more at once, {_MORE_WORKERS}."),
    "queue": ("room in the daemon's queue", "Raise `queue_mb` under [server]."),
    "planning": ("the plans of new epochs", "Raise `prefetch`, or lengthen epochs with `repeat`."),
    "network": ("the network", "Raise `prefetch`, or run a daemon nearer to the trainer."),
    "copy": ("the copy to the device", "Raise `prefetch`, or remove `fields` that go unused."),
    "outage": ("a daemon that was away", "Give the Loader a second replica's address."),
}


def verdict(waiting: float, cause: str | None) -> str:
    """`waiting` is the share of its time that the trainer waits, mostly on `cause`."""
    if round(waiting, 3) < NOTABLE_WAITING:
        return f"The trainer is not held up by data: it waits {waiting:.1%} of its time."
    what, advice = _ADVICE.get(cause or "", ("the daemon", "See `feeder status`."))
    return f"The trainer waits {waiting:.0%} of its time, mostly on {what}. {advice}"
