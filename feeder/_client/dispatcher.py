"""The old home of two classes that `feeder bench` imports. They are in `connection.py`."""

from feeder._client.connection import PendingRequest, Response

__all__ = ["PendingRequest", "Response"]
