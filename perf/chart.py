"""The ratios to peers and to floors as two bar charts, in one SVG image."""

from html import escape

from perf.report import Comparison, figure

_LABEL_WIDTH, _BAR_WIDTH, _NOTE_WIDTH, _ROW_HEIGHT, _TITLE_HEIGHT = 310, 330, 230, 26, 48
_GREY, _BLUE = "#c9d1d9", "#2f6fdb"


def draw(comparisons: list[Comparison]) -> str:
    charts = {
        "Work for one CPU-second, as a multiple of the peer's (grey)": [it for it in comparisons if it.in_chart],
        "The same, as a share of the floor (grey): only the work that nobody can leave out": [
            it for it in comparisons if it.is_floor
        ],
    }
    parts, height = [], 0
    for title, shown in charts.items():
        parts.append(f'<text x="12" y="{height + 30}" font-size="15" font-weight="bold">{title}</text>')
        height += _TITLE_HEIGHT
        scale = _BAR_WIDTH / max([1, *(comparison.efficiency for comparison in shown)])
        for comparison in shown:
            parts += _row(comparison, scale, height)
            height += _ROW_HEIGHT
    size = f'width="{_LABEL_WIDTH + _BAR_WIDTH + _NOTE_WIDTH}" height="{height + 12}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>", ""])


def _row(comparison: Comparison, scale: float, top: int) -> list[str]:
    ratio, (work, peer) = (
        comparison.efficiency,
        (escape(it.replace("`", "")) for it in (comparison.work, comparison.peer)),
    )
    note = f'<tspan font-weight="bold">{figure(ratio)}</tspan> {peer}'
    return [
        f'<text x="{_LABEL_WIDTH - 8}" y="{top + 13}" text-anchor="end">{work}</text>',
        f'<rect x="{_LABEL_WIDTH}" y="{top}" width="{ratio * scale:.1f}" height="18" fill="{_BLUE}"/>',
        f'<rect x="{_LABEL_WIDTH}" y="{top + 5}" width="{scale:.1f}" height="8" fill="{_GREY}"/>',
        f'<text x="{_LABEL_WIDTH + max(ratio, 1) * scale + 6:.1f}" y="{top + 13}">{note}</text>',
    ]
