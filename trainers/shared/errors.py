"""The error that makes a check fail."""


class CheckError(Exception):
    """A step could not be applied, a run failed, or two runs differ."""
