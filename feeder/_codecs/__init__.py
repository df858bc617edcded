"""Decoders for the files in which trainers store arrays. They run no code from a file."""
