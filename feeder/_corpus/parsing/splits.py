"""Chooses among the splits, such as train and test, that a corpus's file names state."""

import logging
import re
from fnmatch import fnmatchcase

from feeder._core.errors import DataError, SettingsError
from feeder._corpus.parsing.files import CorpusFiles

log = logging.getLogger("feeder")

TRAINING = re.compile(r"(?i)(?<![a-z])train(ing)?(?![a-z])")
HELD_OUT = re.compile(
    r"(?i)(?<![a-z])(dev(el(opment)?)?|val(id(ation)?)?|test(ing)?|eval(uation)?)(set)?(?![a-z])"
)


def choose_splits(corpus: CorpusFiles, found: list[str]) -> list[str]:
    wanted = corpus.settings.split
    names = ", ".join(filter(None, found)) or "none"
    if wanted:
        patterns = [wanted] if isinstance(wanted, str) else wanted
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in found):
                raise SettingsError(
                    f'{corpus.path} has no split "{pattern}". It has: {names}. '
                    "Correct the corpus's `split`."
                )
        return [name for name in found if any(fnmatchcase(name, each) for each in patterns)]
    if len(found) <= 1:
        return found
    chosen = [name for name in found if not HELD_OUT.search(name)]
    chosen = list(filter(TRAINING.search, chosen)) or chosen
    if not chosen:
        raise DataError(
            f"{corpus.path} has no split for training, only {names}. Choose with the corpus's "
            f'`split`, as in split = "{found[0]}".'
        )
    if others := [name or "files without a split" for name in found if name not in chosen]:
        log.warning(
            "Using %s of %s, and not %s. To choose other splits, set the corpus's `split` (or "
            "--split).",
            *(", ".join(filter(None, chosen)) or "the other files", corpus.path, ", ".join(others)),
        )
    return chosen
