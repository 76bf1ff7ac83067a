"""A store of the base's samples and scores, which several runs from one base share."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from entrance_lens import folders
from entrance_lens.probes.built_in import CHANGEABLE
from entrance_lens.runs import work
from entrance_lens.runs.manifest import BASE, digest, limits_of

_IN_A_WORKS_KEY = (*CHANGEABLE, "problems", "probes", "own_probes", "weights")


class BaseWork:
    """What was measured on the base alone, kept outside any one run so that the next need not measure it again.

    A part is keyed by the weights and by the settings that a run may change. All other settings, which one run's folder
    holds fixed, here choose the shelf. So a run is only ever given the parts that it would have made itself.
    """

    def __init__(self, root: Path, manifest: Mapping[str, Any], reading: object) -> None:
        """`reading` is whatever else decides a sample's text and verdict, as JSON values."""
        study = manifest["study"]
        fixed = {key: value for key, value in study.items() if key not in _IN_A_WORKS_KEY}
        fixed["sampling"] = study["sampling"] | {"max_new_tokens": limits_of(manifest)[0]}
        fixed["samples_from"] = (study["samples_from"] or {}).get(BASE)
        self.shelf = root / digest([fixed, reading])
        self.weights = study["weights"][BASE]

    def lend(self, folder: Path) -> None:
        """Put it among a run's parts."""
        work.remove_damaged(self.shelf)
        _copy_parts(work.listed_parts(self.shelf), folder)

    def keep(self, folder: Path) -> None:
        """Before the run is finished, since that drops the samples under lower limits, which the next starts from."""
        _copy_parts(filter(self._is_of_the_base_alone, work.listed_parts(folder)), self.shelf)

    def _is_of_the_base_alone(self, part: Path) -> bool:
        record = work.record_of(part)
        depends = record["work"]["depends"] if record else {}
        return depends.get("weights") == [self.weights] and "trees_from" not in depends


def _copy_parts(parts: Iterable[Path], folder: Path) -> None:
    for part in parts:
        if not work.has_part(folder, part.name):
            with folders.atomic(folder / "parts" / part.name) as copy:
                shutil.copytree(part, copy)
