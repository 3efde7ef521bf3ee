"""The ratios as bars, on a logarithmic scale. To the right of the line, Headrace is ahead."""

import math
from html import escape
from statistics import median

LABELS, PER_DOUBLING, ROW, TOP = 400, 52, 24, 46
LOWEST, HIGHEST = -3, 5  # Doublings.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #18222d }
.faint { fill: #5f6d7b }
line { stroke: #dde2e8 }
.even, .spread { stroke: #18222d }
.ahead { fill: #2a9db3 }
.behind { fill: #e0952b }
"""


def draw(rows):
    width, bottom = _x(2**HIGHEST) + 60, TOP + ROW * len(rows)
    parts = [f'<rect width="{width}" height="{bottom + 10}" rx="8" fill="#fff"/>']
    parts.append(
        _text(
            _x(1), 18, "Times as good as the peer, with the spread of the rounds", "middle", "faint"
        )
    )
    for doublings in range(LOWEST, HIGHEST + 1):
        x, kind = _x(2**doublings), "" if doublings else "even"
        parts.append(f'<line class="{kind}" x1="{x}" x2="{x}" y1="{TOP - 4}" y2="{bottom}"/>')
        label = f"{2**doublings}" if doublings >= 0 else f"1/{2**-doublings}"
        parts.append(_text(x, TOP - 9, label, "middle", "faint"))
    for number, row in enumerate(rows):
        parts += _bar(row, TOP + ROW * number + ROW // 2)
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 10}">'
    return "\n".join([head, f"<style>{STYLE}</style>", *parts, "</svg>\n"])


def _bar(row, y):
    leads = [1 / each if row.target.lower_is_better else each for each in row.ratios]
    lead, low, high = median(leads), _x(min(leads)), _x(max(leads))
    left, right = sorted([_x(1), _x(lead)])
    kind = "ahead" if lead >= 1 else "behind"
    return [
        _text(LABELS - 10, y + 4, f"{row.work} ({row.peer})", "end"),
        f'<rect class="{kind}" x="{left}" y="{y - 8}" width="{right - left}" height="16" rx="2"/>',
        f'<line class="spread" x1="{low}" x2="{high}" y1="{y}" y2="{y}"/>',
        _text(max(high, right) + 6, y + 4, f"{lead:.2g}", "start"),
    ]


def _x(lead):
    return round(LABELS + PER_DOUBLING * (min(max(math.log2(lead), LOWEST), HIGHEST) - LOWEST))


def _text(x, y, words, anchor, kind=""):
    return f'<text class="{kind}" x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'
