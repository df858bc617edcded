"""Finds the clips that were left out because a read failed, and not because their bytes are wrong.

Readers, users' own among them, report a cause only as text, and so do the indexes of earlier
releases. So the causes are searched for the system's words for such errors.
"""

import re
from collections.abc import Iterable

from feeder._core.arrays import Arrays
from feeder._corpus.columns import StringColumn
from feeder._io.os_errors import PASSING_CAUSES, REFUSED_CAUSES


def _pattern(causes: Iterable[str]) -> re.Pattern[bytes]:
    return re.compile(f"[(:\\]] ?(?:{'|'.join(map(re.escape, causes))})".encode())


_PASSING, _REFUSED = _pattern(PASSING_CAUSES), _pattern(REFUSED_CAUSES)


def is_failed_read(cause: str) -> bool:
    data = cause.encode(errors="replace")
    return bool(_PASSING.search(data) or _REFUSED.search(data))


def first_passing_failure(arrays: Arrays, problems: Iterable[str]) -> str | None:
    """Describe a clip of an index, or an attached array, that a passing error has left out."""
    if found := _PASSING.search(arrays["skipped.causes.data"].data):
        row = int(arrays["skipped.causes.offsets"].searchsorted(found.start(), "right")) - 1
        file, cause = (
            StringColumn.from_arrays(arrays, f"skipped.{name}")[row] for name in ("files", "causes")
        )
        return f"{file}: {cause}"
    return next((each for each in problems if _PASSING.search(each.encode(errors="replace"))), None)


def count_refusals(arrays: Arrays, problems: Iterable[str]) -> int:
    """Count the clips and attached arrays of an index that could not be read without permission."""
    texts = arrays["skipped.causes.data"].data, "".join(problems).encode(errors="replace")
    return sum(1 for text in texts for _ in _REFUSED.finditer(text))
