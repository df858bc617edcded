"""The Accelerate example in the docs, on several ranks."""

import re

from tests.support.corpora import clip_id

EVERY_ID = [clip_id(number) for number in range(60)]


def test_the_example_resumes_and_its_schedule_ends_with_the_run(tmp_path, accumulating, train):
    def example(name, ranks, *checkpoint):
        arguments = accumulating, tmp_path / name, *(tmp_path / c for c in checkpoint)
        return train("docs/examples/with_accelerate.py", *arguments, ranks=ranks)

    def weights(name):
        return (tmp_path / name / "1-7/model.safetensors").read_bytes()

    unbroken = example("unbroken", 2)
    assert [unbroken.ids(0), unbroken.ids(1)] == [EVERY_ID] * 2
    rates = re.findall(r"Learning rate (\S+)", unbroken.log)
    assert rates == [f"{left / 8000:.6f}" for left in reversed(range(8))]

    resumed = example("resumed", 2, "unbroken/0-3")
    assert resumed.ranks == [batches[4:] for batches in unbroken.ranks]
    assert weights("resumed") == weights("unbroken")

    resized = example("resized", 3, "unbroken/0-3")
    assert sorted(unbroken.ids(0, range(4)) + resized.ids(0)) == resized.ids(1) == EVERY_ID
    assert "discards" not in resumed.log + resized.log
