"""The HTML page that `feeder show` writes.

`preview` builds the batch, and `page` lays it out. Each row has audio from `playback`, and
`figures` with `overlays` of durations, pitch and energy. `media` encodes the pictures and audio.
"""
