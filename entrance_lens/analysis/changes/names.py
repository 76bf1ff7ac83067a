"""The names by which those probes' tables know their interventions and readers."""

from entrance_lens.runs.store import BASE, RL

DECISIVE, HIGH_ENTROPY, ENTRANCE_ALONE = "decisive", "highest entropy", "entrance alone"
DIVERGENT = "most divergent"
"""The decisive tokens of a stored run that chose them without the map."""
TOP, RANDOM = "top", "random"
PATCHED, STEERED, STEERED_AT_RANDOM = "patched", "steered", "steered at random"

BASE_FROM_RL = "the base's choice, from RL's stream"
READERS = {
    "the base's choice, from its own stream": (BASE, BASE, BASE),
    "RL's choice, from its own stream": (RL, RL, RL),
    BASE_FROM_RL: (RL, RL, BASE),
    "the base's reader, on RL's stream": (BASE, RL, BASE),
}
"""Whose stream each is fitted on, whose it is applied to, and whose choice it predicts."""
