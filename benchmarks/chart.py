"""Draws the results of `benchmarks.throughput --json`: speeds over the tuned DataLoader's.

python -m benchmarks.chart results.json [docs/throughput.svg]
"""

import argparse
import json
from html import escape
from pathlib import Path

WIDTH, LEFT, LONGEST, TOP, BAR, GAP = 790, 225, 300, 36, 17, 14
BREAK_AT = 8  # a longer bar is drawn broken, or it would dwarf the others
# Each has a contrast of about 4:1 or more with both a white and a near-black page.
OURS, GREY = "#2f7be0", "#767d87"


def draw(results):
    groups = [(result["title"], list(_bars(result["sides"]))) for result in results.values()]
    scale = LONGEST / min(max(ratio for _, bars in groups for _, ratio, _ in bars), BREAK_AT)
    title = "Speed over a tuned PyTorch DataLoader, on two workers"
    parts, y = [f'<text x="0" y="16" font-weight="600" font-size="15">{title}</text>'], TOP
    for name, bars in groups:
        middle = y + len(bars) * BAR / 2 + 3
        parts.append(f'<text x="{LEFT - 12}" y="{middle}" text-anchor="end">{escape(name)}</text>')
        for label, ratio, colour in bars:
            width = round(min(ratio, BREAK_AT) * scale, 1)
            gaps = f' stroke-dasharray="{width - 32} 4 4 4 20"' if ratio > BREAK_AT else ""
            parts.append(
                f'<g fill="{colour}">'
                f'<path d="M{LEFT} {y + 7}h{width}" stroke="{colour}" stroke-width="14"{gaps}/>'
                f'<text x="{LEFT + width + 6:.1f}" y="{y + 11.5}">{escape(label)}</text></g>'
            )
            y += BAR
        y += GAP
    size = f'width="{WIDTH}" height="{y - GAP}" viewBox="0 0 {WIDTH} {y - GAP}"'
    style = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{GREY}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>'
    return "\n".join([head, f"<title>{title}</title>", *parts, "</svg>\n"])


def _bars(sides):
    """Yields Feeder, the fastest peer, and the fastest with another decoder if that is faster."""
    if "tuned" not in sides:
        raise SystemExit("The results lack the tuned DataLoader. Add `tuned` to `--sides`.")
    ranked = sorted(sides.values(), key=lambda side: -side["speed"])
    peers = [side for side in ranked if side["is_peer"]]
    shown = [side for side in ranked if not side["is_peer"]]
    shown += [peers[0]] if peers[0]["faster_decoder"] else []
    shown.append(next(side for side in peers if not side["faster_decoder"]))
    for side in shown:
        ratio = side["speed"] / sides["tuned"]["speed"]
        label = f"{ratio:.1f}\N{MULTIPLICATION SIGN} {side['title']}"
        yield label, ratio, GREY if side["is_peer"] else OURS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, nargs="?", default=Path("docs/throughput.svg"))
    options = parser.parse_args()
    options.chart.write_text(draw(json.loads(options.results.read_text())), encoding="utf-8")
