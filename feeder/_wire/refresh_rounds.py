"""The values in a refresh request that tell a daemon which ranks belong to one run."""

import uuid

# This epoch asks for the snapshot that a run starts on. No run reaches it, and a Loader sends it
# only to its private daemon.
START_EPOCH = 2**32 - 1


def make_token(since: float | None) -> str:
    """Return a new token. A round that began after the Unix time `since` is the sender's own."""
    return uuid.uuid4().hex + ("" if since is None else f"@{since!r}")


def time_in_token(token: str) -> float | None:
    try:
        return float(token.partition("@")[2])
    except ValueError:
        return None
