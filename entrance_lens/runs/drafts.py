"""A run's next version is written beside it, and takes its place only when it is whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from entrance_lens import folders
from entrance_lens.runs import control, store
from entrance_lens.runs.store import Run
from entrance_lens.runs.work import SoFar, tidy

DRAFT = ".draft"
ADDITIONS = "additions.json"


@contextmanager
def drafting(results: Run) -> Iterator[Run]:
    """Yields these results as a finished run in a folder of its own, to write a report into.

    If that succeeds, the files are moved to the run's folder. If not, that stays as it was, with all of its parts.
    """
    draft = results.folder / DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    try:
        yield _begin(results, draft)
        _publish(draft, results)
    except OSError as error:
        raise folders.write_failure(results.folder, error) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _begin(results: Run, draft: Path) -> Run:
    """With copies of what a report reads from its own folder."""
    draft.mkdir()
    if (results.folder / ADDITIONS).exists():
        shutil.copyfile(results.folder / ADDITIONS, draft / ADDITIONS)
    if "control" in results.manifest:
        control_run = store.open_run(results.folder / control.FOLDER)
        unread = shutil.ignore_patterns("parts", "figures", "export", "report.html")
        shutil.copytree(control_run.folder, draft / control.FOLDER, ignore=unread)
    if isinstance(results, SoFar):
        results.write_to(draft)
        return store.open_run(draft)
    store.write_json(draft / store.MANIFEST, results.manifest)
    return Run(draft, store.read_manifest(draft), {name: results.table(name) for name in results.tables})


def _publish(draft: Path, results: Run) -> None:
    """The manifest goes last. Until then a run with new tables counts as unfinished, and has all of its parts."""
    shutil.rmtree(draft / control.FOLDER, ignore_errors=True)
    if isinstance(results, SoFar):
        results.remove_old_tables()
    if not (draft / ADDITIONS).exists():
        (results.folder / ADDITIONS).unlink(missing_ok=True)
    files = [path for path in draft.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda path: path == draft / store.MANIFEST):
        target = results.folder / path.relative_to(draft)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    if isinstance(results, SoFar):
        tidy(results.folder)
