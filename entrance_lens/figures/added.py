"""The stored figures, findings and verdicts of the user's own probes and claims."""

import json
from typing import Any

import pandas as pd

from entrance_lens.errors import InputError
from entrance_lens.figures.panels import VALUES, Plot, figure
from entrance_lens.runs.store import Run
from entrance_lens.settings import read_text
from entrance_lens.user_code import require_plain_name

FILE = "additions.json"


def added(run: Run) -> dict[str, Any]:
    if not (path := run.folder / FILE).exists():
        return {"claims": {}, "findings": [], "figures": []}
    try:
        return json.loads(read_text(path))
    except ValueError:
        raise InputError(f"{path} is damaged. Run the study's command again, which repeats no work.") from None


def added_plots(run: Run) -> list[Plot]:
    def plot(name: str, title: str, caption: str, rows: list[dict[str, Any]]) -> Plot:
        require_plain_name(name, "figure")
        table = pd.DataFrame(rows).astype(dict.fromkeys(VALUES, float) | {"x": object})
        return Plot(name, title, caption, (), lambda _: figure(table))

    return [plot(**stored) for stored in added(run)["figures"] if stored["rows"]]
