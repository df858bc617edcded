"""Compares Feeder with other loaders, from audio files to padded batches on two workers.

    python -m benchmarks.throughput [--recordings LJSpeech-1.1/wavs] [--json results.json]

The first epoch is not timed: it checks that every clip comes once, with the right values, and it
fills the store for the side that has one.
"""

import argparse
import json
from pathlib import Path

from benchmarks.peers import SIDES
from benchmarks.support import print_table
from benchmarks.timing import installed_sides, start_sides
from benchmarks.workloads import WORKLOADS, add_corpus_options, corpora

DEFAULT_SIDES = ["feeder", "store", "usual", "tuned", "spdl", "lhotse", "dali"]


def print_sides(title, sides):
    fastest = max((side["speed"] for side in sides.values() if side["is_peer"]), default=None)
    header = ["Loader", "Audio s/s", "Range", "Over the fastest peer", "CPU s per audio hour"]
    rows = [
        [
            side["title"],
            f"{side['speed']:,.0f}",
            f"{min(side['speeds']):,.0f}-{max(side['speeds']):,.0f}",
            f"{side['speed'] / fastest:.2f}x" if fastest else "",
            f"{side['cpu']:.2f}",
            f"{side['error']:.0e}",
        ]
        for side in sorted(sides.values(), key=lambda side: -side["speed"])
    ]
    print_table(title, [*header, "Mean error"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_corpus_options(parser)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=DEFAULT_SIDES)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=1, help="of each turn, at least")
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()
    chosen, results = list(installed_sides(options.sides)), {}
    with corpora(options) as corpus_for:
        for name in options.workloads:
            workload = WORKLOADS[name]
            corpus = corpus_for(workload)
            sides = [side for side in chosen if side != "store" or workload.can_store]
            with start_sides(name, corpus, sides) as run_rounds:
                side_results = run_rounds(options.rounds, options.seconds)
            hours = corpus.samples.sum() / workload.rate / 3600
            print_sides(
                f"{workload.title} ({len(corpus.paths):,} clips, {hours:.1f} hours):", side_results
            )
            results[name] = {"title": workload.title, "sides": side_results}
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
