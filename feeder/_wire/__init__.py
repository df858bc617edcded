"""The messages of docs/design/protocol.md, and their encoding. This package opens no sockets."""
