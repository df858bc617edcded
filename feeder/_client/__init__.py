"""The trainer's side of Feeder: the Loader, its connection, and the copy to the device.

To follow one batch, read these files in order:

1. `loader.py` works out the batch's address: its epoch, step and rank.
2. `session.py` requests the batch ahead of time, and turns the reply into a `Batch`.
3. `connection.py` sends the request to a daemon and receives the reply, on a background thread.
4. `devices.py` copies the reply's arrays to the trainer's device.
"""
