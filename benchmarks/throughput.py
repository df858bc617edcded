"""Compares Feeder with other loaders, from audio files to padded batches on two workers.

    python -m benchmarks.throughput [--recordings LJSpeech-1.1/wavs] [--json results.json]

The first epoch is not timed: it checks that every clip comes once, with the right values, and it
fills the store for the side that has one.
"""

import argparse

from benchmarks.peers import SIDES
from benchmarks.support import print_table, write_json
from benchmarks.timing import installed_sides, start_sides
from benchmarks.workloads import add_common_options, chosen_workloads

DEFAULT_SIDES = ["feeder", "store", "usual", "tuned", "spdl", "webdataset", "lhotse", "dali"]
DEFAULT_SIDES += [side for side, spec in SIDES.items() if spec.faster_decoder]


def print_sides(title, sides):
    tuned, fastest = sides.get("tuned"), _fastest_peer(sides)
    header = ["Loader", "Audio s/s", "Range", "Over the tuned DataLoader", "Over the fastest peer"]
    header += ["CPU s per audio hour", "MB", "Of it, shared", "Mean error"]
    rows = [
        [
            side["title"],
            f"{side['speed']:,.0f}",
            f"{min(side['speeds']):,.0f}-{max(side['speeds']):,.0f}",
            _ratio(side, tuned),
            _ratio(side, fastest),
            f"{side['cpu']:.2f}",
            *(f"{side[key]:,.0f}" if key in side else "" for key in ("memory_mb", "shared_mb")),
            "" if side["error"] is None else f"{side['error']:.0e}",
        ]
        for side in sorted(sides.values(), key=lambda side: -side["speed"])
    ]
    print_table(title, header, rows)


def print_summary(results):
    rows = []
    for result in results.values():
        sides = result["sides"]
        if ours := sides.get("feeder"):
            others = sides.get("tuned"), _fastest_peer(sides, False), _fastest_peer(sides)
            speeds = (_ratio(ours, other) for other in others)
            rows.append([result["title"], *speeds, _ratio(ours, others[0], "memory_mb")])
    header = ["Work", "The tuned DataLoader", "The fastest peer without a faster decoder"]
    header += ["The fastest peer", "Memory, over the tuned DataLoader's"]
    print_table("Feeder's speed over:", header, rows)


def _fastest_peer(sides, any_decoder=True):
    peers = [side for side in sides.values() if side["is_peer"]]
    peers = [side for side in peers if any_decoder or not side["faster_decoder"]]
    return max(peers, key=lambda side: side["speed"], default=None)


def _ratio(side, other, key="speed"):
    return f"{side[key] / other[key]:.2f}x" if other and key in other else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_common_options(parser)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=DEFAULT_SIDES)
    options = parser.parse_args()
    chosen, results = list(installed_sides(options.sides)), {}
    with chosen_workloads(options) as workloads:
        for name, workload, corpus in workloads:
            if not (sides := [side for side in chosen if SIDES[side].runs(workload)]):
                print(f"Skipping `{name}`, which none of these sides runs.")
                continue
            with start_sides(workload, corpus, sides) as run_rounds:
                side_results = run_rounds(options.rounds, options.seconds)
            hours = corpus.samples.sum() / workload.rate / 3600
            print_sides(
                f"{workload.title} ({len(corpus.paths):,} clips, {hours:.1f} hours):", side_results
            )
            results[name] = {"title": workload.title, "sides": side_results}
            write_json(options.json, results)
    print_summary(results)


if __name__ == "__main__":
    main()
