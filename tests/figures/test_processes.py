import shutil
from pathlib import Path

from entrance_lens import Run, open_run
from entrance_lens.report import telling, writing


def test_two_processes_draw_the_same_files_as_one(tmp_path, monkeypatch):
    stored = open_run(shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run-v1", tmp_path / "run"))
    plots = list(telling.plots_of(stored).values())[:2]
    monkeypatch.setattr(writing, "FIGURES_FOR_A_PROCESS", 1)
    monkeypatch.setattr(writing.joblib, "cpu_count", lambda: 2)
    two, one = (writing._save_figures(Run(stored.folder, stored.manifest | {"threads": n}), plots) for n in (2, 1))
    assert one == two and list(one) == [plot.name for plot in plots] and all(own.png for own in one.values())
