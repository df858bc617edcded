"""Checks whether durations follow the sound, and whether the CTC loss finds swapped transcripts.

    python -m benchmarks.alignment LJSPEECH_FOLDER [--model NAME] [--clips 32]

No true boundaries are available, so the scores are judged by what the signal shows. Each column is
a share of frames, and higher is better:

    pauses    in 150 ms or more that is 40 dB under the peak: given to spaces or punctuation
    speech    within 25 dB of the peak: given to letters
    vowels    given to a, i, o or u: voiced
    f, p, k   given to those letters: unvoiced
    hiss      with most of their power above 4 kHz: given to s, z, c, x, t, j, h, g or f
    words     at a letter's spike on the best CTC path: given to that letter's word
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from scipy.ndimage import binary_opening
from scipy.special import log_softmax

from feeder._dsp.alignment import align, ctc_loss, find_spikes, find_unspoken, monotonic_durations
from feeder._dsp.pitch import PitchSettings, track_pitch
from feeder._dsp.resampling import resample
from feeder._features.ctc_model import CtcModel

HOP = 256


class AlignedClip(NamedTuple):
    """A clip's audio and symbols, with the CTC model's output for them."""

    audio: np.ndarray
    rate: int
    symbols: list[str]
    logits: np.ndarray
    classes: np.ndarray
    blank: int

    @property
    def frames(self):
        return len(self.audio) // HOP


def read_clips(folder, model: CtcModel, count):
    for line in (folder / "metadata.csv").read_text("utf-8").splitlines()[:count]:
        name, *_, text = line.split("|")
        audio, rate = soundfile.read(folder / "wavs" / f"{name}.wav", dtype="float32")
        symbols = list(text.lower())
        yield AlignedClip(
            audio, rate, symbols, *model(resample(audio, rate, model.sample_rate), symbols)
        )


def by_score(clip, score):
    options = {"blank": clip.blank, "frames": clip.frames, "pauses": find_unspoken(clip.symbols)}
    return align(clip.logits, clip.classes, score=score, **options)[0]


def by_probability(clip, share_blank):
    """Punctuation is scored as a space, which did better than scoring it as the blank."""
    steps = ((np.arange(clip.frames) + 0.5) * len(clip.logits) / clip.frames).astype(int)
    scores = log_softmax(clip.logits, axis=1)[steps]
    if share_blank:
        scores = np.logaddexp(scores, scores[:, [clip.blank]])
    space = max(clip.classes[np.array(clip.symbols) == " "], default=clip.blank)
    return monotonic_durations(scores[:, np.where(clip.classes < 0, space, clip.classes)])


METHODS = {
    "equal durations": lambda c: np.diff(np.linspace(0, c.frames, len(c.symbols) + 1).astype(int)),
    "log-probabilities": lambda clip: by_probability(clip, share_blank=False),
    "sharing the blank": lambda clip: by_probability(clip, share_blank=True),
    "shifted": lambda clip: by_score(clip, "shifted"),
    "spikes (default)": lambda clip: by_score(clip, "spikes"),
}


def score_frames(clip, durations):
    """Returns, for each column, whether each frame that it counts went to a fitting token."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(clip.audio, HOP // 2), 2 * HOP)
    power = np.abs(np.fft.rfft(windows[::HOP][: clip.frames] * np.hanning(2 * HOP))) ** 2
    total = power.sum(axis=1)
    level = 10 * np.log10(total / total.max() + 1e-12)
    treble = power[:, np.fft.rfftfreq(2 * HOP, 1 / clip.rate) > 4000].sum(axis=1)
    hiss = binary_opening((treble > total / 2) & (level > -35), np.ones(3))
    pause = binary_opening(level < -40, np.ones(round(0.15 * clip.rate / HOP)))
    grid = {"hop_length": HOP, "frames": clip.frames, "first_centre": HOP / 2}
    voiced = track_pitch(clip.audio, sample_rate=clip.rate, settings=PitchSettings(), **grid) > 0

    owners = np.repeat(np.arange(len(durations)), durations)
    given, is_letter = np.array(clip.symbols)[owners], ~find_unspoken(clip.symbols)
    words = np.where(is_letter, np.cumsum(~is_letter), -1)
    known = np.flatnonzero(clip.classes >= 0)
    starts, _ = find_spikes(clip.logits, clip.classes[known], clip.blank)
    at_spikes = owners[((starts + 0.5) * clip.frames / len(clip.logits)).astype(int)]
    return {
        "pauses": ~is_letter[owners][pause],
        "speech": is_letter[owners][level > -25],
        "vowels": voiced[np.isin(given, list("aiou"))],
        "f, p, k": ~voiced[np.isin(given, list("fpk"))],
        "hiss": np.isin(given, list("szcxtjhgf"))[hiss],
        "words": (words[at_spikes] == words[known])[is_letter[known]],
    }


def compare_scores(clips):
    for number, (name, method) in enumerate(METHODS.items()):
        results = [score_frames(clip, method(clip)) for clip in clips]
        if not number:
            print(" " * 18, *(f"{column:>8}" for column in results[0]))
        shares = (np.concatenate([v[column] for v in results]).mean() for column in results[0])
        print(f"{name:18}", *(f"{share:8.1%}" for share in shares))


def swap_transcripts(clips):
    """Each clip gets the text of the clip nearest in length, which is the hardest to tell."""

    def loss(audio_clip, text_clip):
        try:
            return ctc_loss(
                audio_clip.logits, text_clip.classes[text_clip.classes >= 0], audio_clip.blank
            )
        except ValueError:
            return np.inf  # The text does not even fit.

    ordered = sorted(clips, key=lambda clip: clip.frames)
    pairs = list(zip(ordered[::2], ordered[1::2], strict=False))
    own = np.array([loss(clip, clip) for clip in clips])
    swapped = np.array([loss(*each) for pair in pairs for each in (pair, pair[::-1])])
    for name, losses in (("own", own), ("swapped", swapped)):
        low, middle, high = losses.min(), np.median(losses), losses.max()
        print(f"loss with {name:7} text: {low:.3f} to {high:.3f}, median {middle:.3f}")
    print(f"{np.sum(swapped > own.max())} of {len(swapped)} swapped score worse than every own")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--clips", type=int, default=32)
    arguments = parser.parse_args()
    model = CtcModel(arguments.model)
    start = time.process_time()
    clips = list(read_clips(arguments.folder, model, arguments.clips))
    middle = time.process_time()
    for clip in clips:
        by_score(clip, "spikes")
    seconds = sum(len(clip.audio) / clip.rate for clip in clips)
    speeds = seconds / (middle - start), seconds / (time.process_time() - middle)
    print(f"{len(clips)} clips, {seconds:.0f} s")
    print(f"times real time, in CPU time: model {speeds[0]:.1f}, search and loss {speeds[1]:.0f}")
    compare_scores(clips)
    swap_transcripts(clips)


if __name__ == "__main__":
    main()
