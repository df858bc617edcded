import errno
from pathlib import Path

import numpy as np

from feeder._corpus.index.hashes import content_hashes
from feeder._io.mapping import mapped_paths


def test_hashes_are_added_where_a_mapped_file_cannot_be_replaced(tmp_path, monkeypatch):
    def replace_as_on_windows(path, target, replace=Path.replace):
        if target in mapped_paths():
            raise PermissionError(errno.EACCES, "Access denied")
        return replace(path, target)

    def hashes(count):
        versions = np.arange(count, dtype=np.uint64)
        return content_hashes(tmp_path / "cache", versions, lambda row: (str(clips[row]), 0, 0))

    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    clips = [tmp_path / f"{number}.wav" for number in range(3)]
    for clip in clips:
        clip.write_text(clip.name * 10)
    hashes(2)
    grown = hashes(3)
    assert len(set(grown)) == 3
    clips[2].unlink()  # Only the cache can know its hash now.
    np.testing.assert_array_equal(hashes(3), grown)
