from pathlib import Path

import pandas as pd
import pytest

from entrance_lens import Run
from entrance_lens.probes.entrance import entrance_results


def run_of(logits):
    rows = [
        {"checkpoint": label, "problem": problem, "token_id": token, "logit": logit, "begins_entrance": token < 3}
        for (label, problem), of_tokens in logits.items()
        for token, logit in enumerate(of_tokens)
    ]
    return Run(Path(), {"tables": []}, {"first_token": pd.DataFrame(rows)})


def test_leads_and_favourites_are_of_the_tokens_that_begin_an_entrance():
    base = {("base", "kept"): [1, 2, 0, 9], ("base", "changed"): [3, 2, 1, 9], ("base", "no choice"): [1]}
    run = run_of(base | {("rl", "kept"): [11, 15, 10, 0], ("rl", "changed"): [0, 0, 2, 9], ("rl", "no choice"): [1]})
    assert entrance_results.leads(run).to_dict() == {"base": {"changed": 1, "kept": 1}, "rl": {"changed": 2, "kept": 4}}
    assert entrance_results.keeps_the_favourite(run).to_dict() == {"changed": 0, "kept": 1}
    kept = entrance_results.by_rank(run).query("checkpoint == 'rl' and problem == 'kept'").sort_values("rank")
    assert kept["logit"].tolist() == pytest.approx([3, -1, -2])
    assert entrance_results.are_compared(run) and not entrance_results.are_compared(run_of(base))
