"""Takes the headers of loose files in a store from their manifest, to save a request for each.

The index must equal that of a local copy. So a sample of the files is probed first, and only a
length that is exact to the sample is taken. The decoder compares it with the file at every read.
"""

from collections import Counter
from contextlib import closing, suppress

import numpy as np
from numpy.typing import NDArray

from feeder._codecs import audio, decoder
from feeder._codecs.audio_info import MAX_RECORDING_SECONDS, SAMPLE_BYTES, STATED
from feeder._core.arrays import Ints
from feeder._core.parallel import parallel_map
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.index.large_arrays import row_blocks
from feeder._corpus.index.listing import CorpusListing
from feeder._corpus.index.parts import path_hashes
from feeder._io.listings import object_pages
from feeder._io.remote import PARALLEL_REQUESTS, has_listing, is_url
from feeder._io.source import BadDataError, open_source

SAMPLE_FILES = 32
# A page of a listing has 1,000 keys. It costs about as much money as ten probes, and pages come
# one after another while probes run in parallel.
_MIN_CLIPS_IN_FOLDER, _CLIPS_PER_PAGE = 8, 50
# Allows for a duration with six decimals, or in float32.
_TOLERANCE_SAMPLES = 0.05

_Infos = NDArray[np.void]
"""Records of `AUDIO_INFO_DTYPE`."""


def take_stated_headers(
    listing: CorpusListing, infos: _Infos, files: Ints, earlier: CorpusIndex | None
) -> None:
    """Fill `infos` for the rows that need no probe. `files` is as in `ProbeResults`."""
    rows = _candidates(listing, infos, files, earlier)
    if len(rows) <= SAMPLE_FILES:
        return
    is_sampled = np.zeros(len(rows), bool)
    is_sampled[np.linspace(0, len(rows) - 1, SAMPLE_FILES).astype(int)] = True
    sample, rows = _probe_sample(listing, infos, rows[is_sampled]), rows[~is_sampled]
    if 2 * len(sample) < SAMPLE_FILES:
        return
    probed = infos[sample]
    stated = _stated_infos(listing, sample, probed[0])
    if any((stated[name] != probed[name]).any() for name in ("sample_rate", "channels", "frames")):
        return
    stamps = _list_stamps(listing, rows)
    for block in row_blocks(len(rows)):
        some = rows[block]
        stated = _stated_infos(listing, some, probed[0])
        stated["file_size"], stated["modified_ns"] = stamps[block].T
        stated["length"] = stated["file_size"]
        is_taken = _is_exact(listing, some, stated, probed)
        infos[some[is_taken]] = stated[is_taken]


def _candidates(
    listing: CorpusListing, infos: _Infos, files: Ints, earlier: CorpusIndex | None
) -> Ints:
    """The rows that have a WAV or FLAC object to themselves, and state its length."""
    # With a start, a duration is that of a part of the file.
    is_wanted = (listing.samples > 0) | (np.isnan(listing.starts) & (listing.durations > 0))
    is_wanted &= listing.has_file & (infos["length"] < 0) & (np.bincount(files) == 1)[files]
    if earlier is not None:
        # What an earlier probe has left out must not return. The watcher has the bad files' paths.
        is_wanted &= ~np.isin(listing.lines, [each.line for each in earlier.skipped])
        watched = path_hashes(earlier.metadata["stamps"])[:, 0]
        is_wanted &= ~np.isin(listing.path_hashes[:, 0], watched)
    rows = np.flatnonzero(is_wanted)
    rows = rows[_has_suffix(listing, rows, ".wav", ".flac")]
    codes, folders = listing.paths.folders
    is_listed = np.array([is_url(each) and has_listing(each) for each in folders], bool)
    is_listed &= np.bincount(codes[rows], minlength=len(folders)) >= _MIN_CLIPS_IN_FOLDER
    chosen: Ints = rows[is_listed[codes[rows]]]
    return chosen


def _has_suffix(listing: CorpusListing, rows: Ints, *suffixes: str) -> NDArray[np.bool_]:
    names = listing.paths.names
    return np.fromiter((names[row].lower().endswith(suffixes) for row in rows.data), bool)


def _probe_sample(listing: CorpusListing, infos: _Infos, rows: Ints) -> Ints:
    """Probe into `infos`. Returns the rows whose files exist, or none if the rest is in doubt."""

    def probe(row: int) -> bool:
        try:
            with closing(open_source(listing.paths[row])) as source:
                is_checked = audio.can_check_length(source)
                infos[row] = audio.probe_source(source, 0, -1)
                return is_checked
        except (BadDataError, OSError) as error:
            # A listing shows which other files are missing, but not which are damaged.
            return isinstance(error, FileNotFoundError)

    is_good = list(parallel_map(probe, rows.data, PARALLEL_REQUESTS, None))
    found: Ints = rows[(infos["frames"][rows] > 0) & all(is_good)]
    return found


def _stated_infos(listing: CorpusListing, rows: Ints, usual: np.void) -> _Infos:
    """The headers that the manifest states. The `usual` one gives what it leaves out."""
    stated, has_header = np.zeros(len(rows), usual.dtype), listing.samples[rows] > 0
    seconds = np.nan_to_num(listing.durations[rows]).clip(0, MAX_RECORDING_SECONDS + 1)
    stated["codec"] = STATED
    for name, column, default in (
        ("sample_rate", listing.sample_rates, usual["sample_rate"]),
        ("channels", listing.channel_counts, usual["channels"]),
        ("frames", listing.samples, np.rint(seconds * usual["sample_rate"])),
    ):
        stated[name] = np.where(has_header, column[rows], default)
    return stated


def _is_exact(
    listing: CorpusListing, rows: Ints, stated: _Infos, probed: _Infos
) -> NDArray[np.bool_]:
    """Whether each row's object exists, and its stated length can be trusted."""
    frames, rates, sizes = stated["frames"], stated["sample_rate"].astype(int), stated["file_size"]
    seconds = np.where(np.isnan(listing.durations[rows]), frames / rates, listing.durations[rows])
    # 3.27 s is a whole number of samples at 16 kHz, but it may stand for any of 160 lengths.
    scale = 10 ** (np.ceil(np.log10(rates)) - 1)
    may_be_rounded = np.isclose(np.rint(seconds * scale) / scale, seconds, rtol=1e-7, atol=0)
    is_precise = ~may_be_rounded & (abs(seconds * rates - frames) < _TOLERANCE_SAMPLES)
    is_exact: NDArray[np.bool_] = np.where(
        _has_suffix(listing, rows, ".wav"),
        _has_wav_size(stated, probed),
        is_precise | (listing.samples[rows] > 0),
    )
    is_exact &= (sizes > 0) & (frames > 0) & (frames <= MAX_RECORDING_SECONDS * rates)
    # A short part of a long recording is read faster with its real header.
    is_exact &= decoder.is_read_whole(sizes, frames.astype(float), seconds * rates)
    return is_exact


def _has_wav_size(stated: _Infos, probed: _Infos) -> NDArray[np.bool_]:
    """Whether each size is that of its samples and of the usual header in `probed`."""

    def overhead(infos: _Infos, sample_bytes: int | Ints) -> Ints:
        data = infos["frames"] * infos["channels"] * sample_bytes
        rest: Ints = infos["file_size"] - data - data % 2  # chunks are padded to an even size
        return rest

    widths = np.array([SAMPLE_BYTES.get(each, 0) for each in probed["codec"].tolist()])
    layouts = Counter(zip(widths[widths > 0], overhead(probed, widths)[widths > 0], strict=True))
    fits = np.zeros(len(stated), bool)
    for (width, usual), _ in layouts.most_common(1):
        fits |= overhead(stated, width) == usual
    return fits


def _list_stamps(listing: CorpusListing, rows: Ints) -> NDArray[np.int64]:
    """[rows, 2]: each object's size and version, or zeros if no listing has shown it."""
    hashes, stamps = listing.path_hashes[rows], np.zeros((len(rows), 2), np.int64)
    order = hashes[:, 0].argsort()
    keys = hashes[order, 0]
    codes, folders = listing.paths.folders
    clips = np.bincount(codes[rows])

    def list_folder(code: int) -> None:
        budget, pages = range(1 + clips[code] // _CLIPS_PER_PAGE), object_pages(folders[code][:-1])
        # The rest is probed. That needs no right to list, and it reports an outage.
        with suppress(OSError):
            for _, page in zip(budget, filter(None, pages), strict=False):
                listed = path_hashes(page)
                at = order[keys.searchsorted(listed[:, 0]).clip(max=len(keys) - 1)]
                is_clip = (hashes[at] == listed).all(axis=1)
                stamps[at[is_clip]] = np.array(list(page.values()))[is_clip]

    for _ in parallel_map(list_folder, np.flatnonzero(clips).data, PARALLEL_REQUESTS, None):
        pass
    return stamps
