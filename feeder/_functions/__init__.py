"""Runs users' functions in processes of their own, so that they neither hold the GIL nor crash us.

In the daemon, a `UserFunction` (`function.py`) takes a `FunctionProcess` from a pool (`process.py`)
and sends it many calls at once (`messages.py`, over `channel.py`). That process runs `worker.py`,
which imports the user's code as the daemon saw it (`sources.py`) and makes the calls (`calls.py`,
or `batched.py` for a function that takes a padded batch).

Every such process imports this package, so it may import only NumPy and `_core`.
"""
