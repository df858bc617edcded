"""Streams built in this process, without a daemon."""

from pathlib import Path

from feeder._config.config import parse_config
from feeder._config.recipes import tomllib
from feeder._core.stopwatch import Stopwatch
from feeder._server.plan_cache import BatchJobLookahead
from feeder._stream.catalog import StreamCatalog
from tests.support.corpora import settings


def catalog(corpus, folder=Path(), **tables):
    return StreamCatalog(parse_config(settings(corpus, **tables), folder, "config.toml"))


def from_toml(text, folder):
    return StreamCatalog(parse_config(tomllib.loads(text), folder, "config.toml"))


def stream(corpus, folder=Path(), **train):
    train = {"recipe": "tts", "batch_size": 4} | train
    return catalog(corpus, folder, train=train).latest["train"]


def jobs(stream, number=0):
    epoch = stream.epoch(number)
    plan, lookahead = stream.plan(epoch), BatchJobLookahead()
    return [lookahead.job(stream, epoch, plan, step, 0) for step in range(plan.steps)]


def epoch(stream, number=0):
    return [job.build(Stopwatch()) for job in jobs(stream, number)]


def fetch(stream, *ids):
    return stream.fetch(ids).build(Stopwatch()).values


def ids(stream):
    return [stream.table.id(clip) for clip in stream.filter_result.clips]


def left_out_clips(stream):
    """Yields every clip that indexing or filtering leaves out, with its file, line and cause."""
    for corpus in stream.table.corpora:
        yield from corpus.index.skipped
    for group in stream.filter_result.left_out:
        yield from group.report(stream.table)
