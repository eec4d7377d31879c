"""The README's bar chart, as SVG."""

from xml.sax.saxutils import escape

from gateway.bench.workloads import WORKLOADS

LABELS, PANEL, BAR, ROW, TOP = 150, 240, 175, 26, 78
OURS, THEIRS, INK, FAINT = "#d9480f", "#9aa5b1", "#1f2933", "#616e7c"


def draw(speeds: dict[str, dict[str, float]], workloads: list[str], caption: str) -> str:
    names = sorted(speeds, key=lambda name: -speeds[name].get(workloads[0], 0))
    width, height = LABELS + PANEL * len(workloads), TOP + ROW * len(names) + 34
    parts = [f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>']

    def text(x: float, y: float, words: str, style: str = "") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>')

    text(16, 26, "Generated tokens a second (more is better)", 'font-size="15" font-weight="600"')
    for row, name in enumerate(names):
        text(LABELS - 10, TOP + ROW * row + 13, name, 'text-anchor="end"')
    for column, workload in enumerate(workloads):
        left, clients = LABELS + PANEL * column, WORKLOADS[workload].clients
        text(left, TOP - 14, f"{workload}: {clients} client{'s' * (clients > 1)}", 'font-weight="600"')
        fastest = max(each.get(workload, 0) for each in speeds.values())
        for row, name in enumerate(names):
            if speed := speeds[name].get(workload):
                top, length = TOP + ROW * row, BAR * speed / fastest
                colour = OURS if name.startswith("Baton") else THEIRS
                parts.append(f'<rect x="{left}" y="{top}" width="{length:.1f}" height="18" rx="2" fill="{colour}"/>')
                text(left + length + 6, top + 13, f"{speed:.1f}" if speed < 20 else f"{speed:.0f}")
    text(16, height - 12, caption, f'font-size="11" fill="{FAINT}"')
    font = f'font-family="system-ui, sans-serif" font-size="13" fill="{INK}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" {font}>'
    return "\n".join([head, *parts, "</svg>\n"])
