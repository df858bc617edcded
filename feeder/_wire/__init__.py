"""The protocol of `docs/protocol.md`: its messages and their encoding. It opens no sockets."""
