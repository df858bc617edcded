"""Signal processing on NumPy arrays. Nothing here knows about files, corpora or streams.

    spectrogram/  linear and mel spectrograms, frame energy, and their settings and presets
    resampling/   sample-rate conversion and speed changes
    pitch/        pitch trackers
    alignment.py  token durations from the output of a CTC model
    prosody.py    pitch and energy per token
    waveform.py   copying into batch rows, pre-emphasis and trimming
    arrays.py     the arrays that all of these take, and their checks

The main functions of each folder are in its `__init__.py`.

Files whose names end in `kernel.py` are compiled to machine code that runs without the GIL (see
`feeder._jit`). They are imported on first use, so importing the other modules does not import
Numba. Kernels check few bounds or none, so callers must check the arrays that they pass.
"""
