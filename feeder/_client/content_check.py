"""Compares the data of daemons that have the same fingerprint. It needs no sockets and no clock.

Each connection to a daemon asks for the `content` of a stream version, and asks again while the
daemon is still reading. The first number that arrives for each clip is the one that all must have.
"""

import math
from dataclasses import dataclass, field

from feeder._wire.content import UNREAD, decode_numbers, differ

# How long a daemon may take to read its clips. Then it is used, and the rest is compared later.
_SECONDS_FOR_ALL, _SECONDS_FOR_ANY = 2.0, 30.0
_MIN_ASK_SECONDS, _RETRY_SECONDS = 0.01, 15.0


@dataclass(slots=True)
class RunContent:
    """What the daemons have said so far about the clips of one stream version."""

    numbers: dict[int, float] = field(default_factory=dict)
    agreeing: list[str] = field(default_factory=list)  # the addresses that have had these numbers
    # Until then, no batch is requested while any daemon that is up has yet to be compared.
    start_by: float = math.inf


@dataclass(slots=True)
class ContentCheck:
    """The comparison of one connection's daemon with a `RunContent`."""

    began_at: float
    is_passed: bool  # whether the daemon may be asked for batches
    ask_at: float = 0.0
    request_id: int = 0  # while the daemon owes the answer
    difference: str = ""  # set if it has other data

    def update(self, run: RunContent, address: str, content: str | None, now: float) -> None:
        """Take in a daemon's answer. One without `content` has nothing to compare."""
        self.request_id, self.ask_at = 0, math.inf
        numbers, seconds = decode_numbers(content or ""), now - self.began_at
        shared = numbers.keys() & run.numbers.keys()
        if count := sum(differ(numbers[place], run.numbers[place]) for place in shared):
            self.is_passed = False
            self.difference = f"{count} of the {len(shared)} clips that were compared differ"
            return
        run.numbers = numbers | run.numbers
        if numbers and address not in run.agreeing:
            run.agreeing.append(address)
        if content and UNREAD in content:
            self.ask_at = now + min(max(seconds / 8, _MIN_ASK_SECONDS), _RETRY_SECONDS)
            self.is_passed |= seconds > (_SECONDS_FOR_ALL if numbers else _SECONDS_FOR_ANY)
        else:
            self.is_passed = True
            if content and not numbers:  # its storage may be away
                self.ask_at = self.began_at = now + _RETRY_SECONDS
        if self.is_passed:
            run.start_by = min(run.start_by, now + _SECONDS_FOR_ALL)
