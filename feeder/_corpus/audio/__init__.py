"""Audio files: `probe` learns a file's `Layout` once, and `read` uses it to fetch samples."""

from feeder._corpus.audio.layout import Layout, Samples, Unreadable
from feeder._corpus.audio.probing import probe
from feeder._corpus.audio.reading import decode_audio, read

SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".webm", ".aac", ".mp4", ".oga"),
    *(".sph", ".aiff", ".aif", ".aifc", ".w64", ".rf64", ".caf", ".au", ".wma", ".amr", ".mka"),
)


def is_audio_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


__all__ = [
    "SUFFIXES",
    "Layout",
    "Samples",
    "Unreadable",
    "decode_audio",
    "is_audio_name",
    "probe",
    "read",
]
