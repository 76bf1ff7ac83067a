import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny

from entrance_lens.studies.api import rebuild_report

STORED = Path(__file__).parents[1] / "fixtures" / "run-v1"
HOSTILE = r"=1+1 </script><img src=x> $\frac{ %_& $"


@pytest.fixture(scope="session")
def stored():
    return STORED


@pytest.fixture(scope="session")
def hostile():
    return HOSTILE


@pytest.fixture(scope="session")
def hostile_run(tmp_path_factory):
    """The stored run, with that text as a checkpoint's name and in its completions."""
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("hostile") / "run")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["checkpoints"][1]["name"] = HOSTILE.replace("</", "<")
    manifest["checkpoints"][-1]["name"] = manifest["given"]["rl"][-1] = HOSTILE
    (folder / "manifest.json").write_text(json.dumps(manifest))
    samples, examples = (pd.read_parquet(folder / "tables" / f"{name}.parquet") for name in ("samples", "examples"))
    samples.assign(completion=HOSTILE).to_parquet(folder / "tables" / "samples.parquet")
    examples["tokens"] = [[HOSTILE, *tokens[1:]] for tokens in examples["tokens"]]
    examples.to_parquet(folder / "tables" / "examples.parquet")
    wanted = ("attribution", "coverage", "trajectory")
    with pytest.MonkeyPatch.context() as patch:
        tiny.draw_only(patch, *wanted)
        return rebuild_report(folder)
