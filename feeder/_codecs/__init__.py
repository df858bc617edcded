"""Decoders that turn bytes into audio samples or arrays. They never run code from a file.

audio.py is the entry point for audio. For arrays, there is a module for each file type, which says
where each array is stored as an `ArrayRef`.
"""
