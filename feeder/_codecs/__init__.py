"""Decoders that turn bytes into audio samples or arrays. They never run code from a file.

For audio, audio.py probes and reads one file, and batch.py reads many at once. Both give jobs.py's
table to the decoders in decoder.py. A module named `*_kernel.py` holds compiled code.
joined.py finds the parts of a file that was made by joining several, which audio.py then reads.

For arrays, there is a module for each file type, which says where each array is stored as an
`ArrayRef`.
"""
