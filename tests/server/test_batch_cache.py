"""Which sent batches stay cached in the queue for other training jobs."""

import itertools

from tests.support.batches import numpy_loader, summary
from tests.support.corpora import STREAMS, write_config
from tests.support.wire import await_status

QUEUE_MB = 8


def test_a_lone_job_caches_only_its_first_batches_until_a_second_comes(tmp_path, corpus, start):
    served = start(write_config(tmp_path, corpus, server={"queue_mb": QUEUE_MB}, **STREAMS))

    def take(job, count):
        """Returns the batches, the number of builds so far, and the cached share of the queue."""
        batches = list(map(summary, itertools.islice(job, count)))
        found = await_status(served.address, lambda status: not status["queue_reserved_bytes"])
        built = found["streams"][0]["batches_built"]
        return batches, built, found["queue_kept_bytes"] / (QUEUE_MB * 2**20)

    with numpy_loader(served.address) as one, numpy_loader(served.address) as two:
        leader, follower = (itertools.chain(*[loader] * 9) for loader in (one, two))
        first, _, cached = take(leader, 45)
        assert 0 < cached <= 1 / 8 + 0.01
        built = take(leader, 0)[1]
        again, built_again, _ = take(follower, 2)
        assert again == first[:2]
        assert built_again <= built + 4  # only the leader's prefetched requests, if they came late

        take(follower, 43)
        ahead, built, cached = take(leader, 30)
        assert cached > 1 / 4
        behind, built_again, _ = take(follower, 30)
        assert behind == ahead
        assert built_again <= built + 4
