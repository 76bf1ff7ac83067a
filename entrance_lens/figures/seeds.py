"""The report on several training seeds."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from entrance_lens.analysis.intervals import Estimate
from entrance_lens.figures import style
from entrance_lens.figures.page import save_figure, write_page


def write_seeds_report(summary: dict[str, Any], folder: Path) -> None:
    contrasts = {
        f"{name}: {label}": entry
        for name, claim in summary["claims"].items()
        for label, entry in claim["contrasts"].items()
    }
    groups = {
        "contrasts": (contrasts, "contrast (above zero favours the claim)"),
        "layers": (summary["attribution"], "part of the gap"),
    }
    with style.house_style():
        images = {
            name: save_figure(_forest(entries, summary["runs"], quantity), folder / "figures" / name)
            for name, (entries, quantity) in groups.items()
            if entries
        }
    write_page(folder / "report.html", "seeds.html", summary=summary, images=images)


def _forest(entries: dict[str, Any], runs: list[str], quantity: str) -> Figure:
    figure, (ax,) = style.panels(height=1.2 + 0.11 * (len(runs) + 1) * len(entries))
    for place, name in enumerate([*runs, "across seeds (t interval)"]):
        across = place == len(runs)
        look: dict[str, Any] = {"color": style.VERMILION if across else style.GREY, "linewidth": 2 if across else 0.9}
        for row, entry in enumerate(entries.values()):
            if values := [*entry["runs"], entry["across_seeds"]][place]:
                value, y = Estimate.of(values), row + 0.7 * (place / len(runs) - 0.5)
                ax.plot([value.low, value.high], [y, y], **look)
                label = (name if across else "each seed, in order") if row == 0 and place in (0, len(runs)) else None
                ax.plot(value.estimate, y, "D" if across else "o", markersize=3.5, label=label, **look)
    ax.set_yticks(range(len(entries)), list(entries), fontsize=8)
    ax.set(xlabel=quantity, ylim=(len(entries) - 0.5, -0.5))
    style.zero_line(ax, vertical=True)
    style.shared_legend(figure, ax)
    return figure
