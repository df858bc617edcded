"""Decides whether an error of `feeder prepare` is one clip's failure, or stops the run."""

from feeder._core.errors import DataError, FeederError, StorageUnavailableError
from feeder._features.examples import Example
from feeder._features.stored import StoredFeature
from feeder._functions.batched import is_out_of_memory


def is_clip_error(error: Exception) -> bool:
    """Return whether only this clip is at fault, so that the run can go on.

    Models reject an input with `ValueError`. From a user's function, that arrives as the cause of
    a `FeederError`.
    """
    if type(error) is FeederError and isinstance(error.__cause__, ValueError):
        return not is_out_of_memory(error.__cause__)
    return isinstance(error, DataError) and not isinstance(error, StorageUnavailableError)


def fatal_error(error: Exception, feature: StoredFeature, example: Example) -> FeederError:
    cause = str(error) if isinstance(error, FeederError) else repr(error)
    id = example.table.id(example.clip)
    return FeederError(f"Preparing `{feature.name}` stopped at the clip {id!r}: {cause}")
