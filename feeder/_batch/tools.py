"""A stream's own code and models, which are loaded once however often it is wired."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from feeder._batch.user_code import UserCode
from feeder._settings import digest

T = TypeVar("T")


class Tools:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._made: dict[str, Any] = {}

    def get(self, make: Callable[[], T], *key: object) -> T:
        if (name := digest(*key)) not in self._made:
            self._made[name] = make()
        return self._made[name]  # type: ignore[no-any-return]

    @property
    def code(self) -> list[UserCode]:
        found = (getattr(tool, "code", tool) for tool in self._made.values())
        return [code for code in found if isinstance(code, UserCode)]
