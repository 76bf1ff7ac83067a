"""The engine: `sample`, `score` and `sweep` under edits, recording any site at any position role."""

from entrance_lens.engine.budget import memory_budget
from entrance_lens.engine.edits import (
    ActivationPatch,
    ForcedPrefix,
    Gates,
    Hook,
    HookTokens,
    LowRankBlend,
    ModuleSwap,
    OtherPrompt,
    RandomShift,
    Record,
    Temperature,
    WeightBlend,
    logit_mix,
)
from entrance_lens.engine.prompts import as_prompt, make_prompt
from entrance_lens.engine.readout import to_activation_cache
from entrance_lens.engine.sampler import sample
from entrance_lens.engine.scorer import score, sweep
from entrance_lens.engine.tree import Tree
from entrance_lens.models.sites import Site, branches
from entrance_lens.tasks.format import Sampling
from entrance_lens.tasks.roles import ENTRANCE, ROLES, Role

__all__ = [
    "ENTRANCE",
    "ROLES",
    "ActivationPatch",
    "ForcedPrefix",
    "Gates",
    "Hook",
    "HookTokens",
    "LowRankBlend",
    "ModuleSwap",
    "OtherPrompt",
    "RandomShift",
    "Record",
    "Role",
    "Sampling",
    "Site",
    "Temperature",
    "Tree",
    "WeightBlend",
    "as_prompt",
    "branches",
    "logit_mix",
    "make_prompt",
    "memory_budget",
    "sample",
    "score",
    "sweep",
    "to_activation_cache",
]
