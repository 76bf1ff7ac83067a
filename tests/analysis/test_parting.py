from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from entrance_lens import Run
from entrance_lens.probes.tokens import token_results


def test_the_checkpoints_part_by_the_squared_distance_of_their_choices_also_if_rl_only_sharpens():
    """One choice decides the outcome. Ten problems have each writer's choices in their exact proportions."""
    chances = {"base": np.array([0.6, 0.4]), "rl": np.array([1.0, 0.0])}
    rows = []
    for writer in chances:
        for problem, choice in enumerate(np.repeat([0, 1], (10 * chances[writer]).astype(int))):
            for finisher in chances:
                keys, before = {"problem": problem, "writer": writer, "finisher": finisher}, chances[finisher][choice]
                cuts = [("", before), ("first_operand", before), ("second_opening", 1.0)]
                rows += [keys | {"step": step, "role": role, "same": same} for step, (role, same) in enumerate(cuts)]
    parting = token_results.parting_by_role(Run(Path(), {"tables": []}, {"forks": pd.DataFrame(rows)})).mean()
    assert parting.to_dict() == pytest.approx({"first_operand": 0, "second_opening": 2 * 0.4**2})
