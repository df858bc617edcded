"""Messages <-> frames, as `docs/protocol.md` gives them. No sockets."""
