"""Compares the default pitch tracker with Praat, in agreement and in speed on one core.

    python -m benchmarks.pitch FOLDER_OF_AUDIO [--fmin 60] [--fmax 600]

Both look in the same range, 256 samples apart, at the times that Praat chooses. A gross error is
a difference of over 20%, in a frame that both call voiced. Speeds are in process CPU time.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import parselmouth
import soundfile

from feeder._dsp.pitch import PitchSettings, track_pitch, warm_up

HOP = 256


def track_both(audio, rate, settings: PitchSettings):
    """Returns Praat's pitch and ours, and the seconds that each took."""
    start = time.process_time()
    praat = parselmouth.Sound(audio.astype(np.float64), rate).to_pitch(
        time_step=HOP / rate, pitch_floor=settings.fmin, pitch_ceiling=settings.fmax
    )
    middle = time.process_time()
    ours = track_pitch(
        audio,
        sample_rate=rate,
        hop_length=HOP,
        frames=praat.n_frames,
        first_centre=praat.x1 * rate - 0.5,  # Praat puts sample 0 half a sample after time 0
        settings=settings,
    )
    return praat.selected_array["frequency"], ours, (middle - start, time.process_time() - middle)


def main():
    defaults = PitchSettings()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fmin", type=float, default=defaults.fmin)
    parser.add_argument("--fmax", type=float, default=defaults.fmax)
    arguments = parser.parse_args()
    settings = PitchSettings(fmin=arguments.fmin, fmax=arguments.fmax)
    paths = sorted(p for p in arguments.folder.rglob("*") if p.suffix in (".wav", ".flac"))
    if not paths:
        parser.error(f"{arguments.folder} holds no WAV or FLAC files")
    clips = [soundfile.read(path, dtype="float32") for path in paths]
    seconds = sum(len(audio) / rate for audio, rate in clips)

    warm_up(settings)
    track_both(*clips[0], settings)
    praat, ours, times = zip(*(track_both(*clip, settings) for clip in clips), strict=True)
    praat, ours, times = np.concatenate(praat), np.concatenate(ours), np.sum(times, axis=0)
    both = (praat > 0) & (ours > 0)
    ratios = ours[both] / praat[both]
    cents = np.abs(1200 * np.log2(ratios))
    print(f"{len(clips)} clips, {seconds:.0f} s, {len(praat):,} frames")
    print(f"voiced in both      {both.mean():.1%}")
    print(f"gross errors        {np.mean(np.abs(ratios - 1) > 0.2):.2%} of those")
    print(f"difference in cents median {np.median(cents):.1f}, 95% {np.quantile(cents, 0.95):.1f}")
    print(f"same voicing        {np.mean((praat > 0) == (ours > 0)):.1%}")
    print(f"voiced in one only  Praat {np.mean((praat > 0) & ~both):.1%}, ", end="")
    print(f"ours {np.mean((ours > 0) & ~both):.1%}")
    print(f"times real time     Praat {seconds / times[0]:,.0f}, ours {seconds / times[1]:,.0f}")


if __name__ == "__main__":
    main()
