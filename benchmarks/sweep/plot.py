"""The sweep as a figure: one panel a family, with width across and the share of the floor up."""

import math

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

MARKERS = {"bf16": "o", "fp32": "s"}
COLORS = {"eager": "tab:gray", "inductor": "tab:orange", "fusegen": "tab:blue"}
COLUMNS = 5


def draw_backend(panel, results, rows, color):
    """A failed point is a cross on the horizontal axis."""
    rows = sorted(rows, key=lambda row: row["width"])
    heights = [(results.floor_share(row) if results.on_gpu else row.get("wall_us")) or math.nan for row in rows]
    panel.plot([row["width"] for row in rows], heights, color=color, linewidth=1)
    for row, height in zip(rows, heights):
        if "failed" in row:
            panel.plot(row["width"], 0, "x", color=color, clip_on=False, transform=panel.get_xaxis_transform())
        else:
            panel.plot(row["width"], height, MARKERS[row["dtype"]], color=color, markersize=4)


def plot(results, path):
    columns = min(COLUMNS, len(results.groups))
    lines = math.ceil(len(results.groups) / columns)
    figure = Figure(figsize=(max(7, 2.8 * columns), 2.6 * lines + 1), layout="constrained")
    panels = figure.subplots(lines, columns, sharex=True, sharey=True, squeeze=False).flatten()
    colors = {backend: COLORS.get(backend, f"C{2 + i}") for i, backend in enumerate(results.backends)}
    for panel, family in zip(panels, results.groups):
        for backend, color in colors.items():
            rows = [row for row in results.rows if (row["group"], row["backend"]) == (family, backend)]
            draw_backend(panel, results, rows, color)
        panel.set(title=family, xscale="log")
        panel.grid(alpha=0.3)
    for panel in panels[len(results.groups) :]:
        panel.set_visible(False)
    for panel in panels[-columns:]:
        panel.set_xlabel("width")
    if results.on_gpu:
        panels[0].set_ylim(0, max(1.1, panels[0].get_ylim()[1]))
        panels[0].yaxis.set_major_formatter(PercentFormatter(1))
        figure.supylabel("share of the floor")
    else:
        panels[0].set_yscale("log")
        figure.supylabel("microseconds, no GPU")
    handles = [Line2D([], [], color=color, label=backend) for backend, color in colors.items()]
    handles += [Line2D([], [], color="black", marker=m, linestyle="", label=dtype) for dtype, m in MARKERS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.suptitle(f"{results.machine['name']}, torch {results.machine['torch']}")
    figure.savefig(path, dpi=110)
