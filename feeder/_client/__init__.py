"""The trainer's side: the Loader, its connection and the hand-off to the device."""
