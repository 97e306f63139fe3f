"""Draws tasks per second as an SVG bar chart."""

from benchmarks.rig import Figures

_NAMES = {
    "stepline": "Stepline, with Kafka",
    "floor": "Redis alone (the floor)",
    "bare": "No durability",
    "restate": "Restate",
    "dbos": "DBOS",
    "langgraph": "LangGraph",
    "temporal": "Temporal, development server",
}
WORKLOADS = ("steps", "agent", "support", "pydantic-ai")
_LEFT, _WIDEST, _ROW = 225, 400, 26


def draw(workloads: dict[str, Figures]) -> str:
    parts, y = [], 8
    for name, figures in workloads.items():
        rates, y = figures["tasks_per_second"], y + _ROW
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{name}: tasks per second</text>')
        for system, rate in sorted(rates.items(), key=lambda pair: -pair[1]):
            y, width = y + _ROW, _WIDEST * rate / max(rates.values())
            colour = "#2457d6" if system == "stepline" else "#9aa6b7"
            parts += [
                f'<text x="{_LEFT - 10}" y="{y}" text-anchor="end">{_NAMES[system]}</text>',
                f'<rect x="{_LEFT}" y="{y - 14}" width="{width:.0f}" height="18" fill="{colour}"/>',
                f'<text x="{_LEFT + width + 8:.0f}" y="{y}">{rate:,.0f}</text>',
            ]
        y += _ROW // 2
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y + 8}" '
    head += 'font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])
