"""The report on several training seeds."""

from pathlib import Path
from typing import Any

import pandas as pd

from entrance_lens.figures.panels import figure, panel
from entrance_lens.report.page import save_figure, write_page


def write_seeds_report(summary: dict[str, Any], folder: Path) -> None:
    contrasts = {
        f"{name}: {label}": entry
        for name, claim in summary["claims"].items()
        for label, entry in claim["contrasts"].items()
    }
    groups = {
        "contrasts": (contrasts, "contrast (above zero favours the claim)"),
        "layers": (summary["attribution"], "the layer's part, base minus RL"),
    }
    drawn = {
        name: save_figure(_forest(entries, summary["runs"], quantity), folder / "figures" / name)
        for name, (entries, quantity) in groups.items()
        if entries
    }
    write_page(folder / "report.html", "seeds.html", summary=summary, drawn=drawn)


def _forest(entries: dict[str, Any], runs: list[str], quantity: str) -> pd.DataFrame:
    names = [*(f"{place}. {run}" for place, run in enumerate(runs, 1)), "across seeds (t interval)"]
    rows = [
        {"name": name, "series": series, "look": "rl" if series == names[-1] else "between"} | values
        for name, entry in entries.items()
        for series, values in zip(names, [*entry["runs"], entry["across_seeds"]], strict=True)
        if values
    ]
    return figure(panel("row", pd.DataFrame(rows), "name", quantity))
