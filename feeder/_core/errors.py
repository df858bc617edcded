"""The errors that Feeder raises. Each message gives the cause, the place and the remedy."""


class FeederError(Exception):
    """The base class of every error that Feeder raises on purpose."""


class SettingsError(FeederError):
    """A setting, an argument or a key is wrong."""


class DataError(FeederError):
    """A corpus or one of its clips cannot be used."""


class StorageUnavailableError(DataError):
    """A read has failed for a cause that says nothing about the data, and may soon be over."""


class MismatchError(FeederError):
    """A saved state or a daemon belongs to other data or other settings than the run's."""


class DaemonError(FeederError):
    """No daemon answered, or one refused the request or broke the protocol."""
