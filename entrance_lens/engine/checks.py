"""Whether edits, records and lengths fit the checkpoint and the prompts that they are used with."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from entrance_lens.engine.edits import (
    ActivationPatch,
    Edit,
    ForcedPrefix,
    Gates,
    Hook,
    LowRankBlend,
    OtherPrompt,
    Record,
    SiteEdit,
    Temperature,
    at_positions,
)
from entrance_lens.engine.prompts import Prompt
from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint, refuse_thickets
from entrance_lens.models.network.parts import Network
from entrance_lens.models.network.sites import EMBEDDING
from entrance_lens.tasks.roles import ROLES


def check_use(checkpoint: Checkpoint, edits: Sequence[Edit], record: Record) -> None:
    for site in record.sites:
        checkpoint.network.check(site)
    if record.sites or not all(isinstance(edit, Temperature | ForcedPrefix) for edit in edits):
        refuse_thickets(checkpoint)


def check_draw(prompts: Sequence[Prompt], count: int, first: int, edits: Sequence[Edit], record: Record) -> None:
    if any(site.part == "pattern" for one in (*edits, record) for site in getattr(one, "sites", ())):
        raise InputError("`sample` takes no attention pattern, whose width grows. Draw first, and use `score`.")
    if count < 1:
        raise InputError(f"The number of samples must be at least 1, not {count}.")
    if not 0 <= first < count:
        raise InputError(f"The index of the first sample must be from 0 to {count - 1}, not {first}.")
    for length in {len(prompt.ids) for prompt in prompts} if record.positions is not None else ():
        if at_positions(record.positions, np.arange(length - 1), length).any():
            raise InputError("`sample` records from the prompt's last token on. Record earlier positions with `score`.")


class NeverFired(InputError):
    pass


def check_edit(edit: SiteEdit, network: Network, prompts: Sequence[Prompt]) -> None:
    kind = type(edit).__name__
    if not edit.sites:
        raise NeverFired(f"The {kind} names no site, so it would never fire.")
    for site in edit.sites:
        network.check(site)
        if not isinstance(edit, ActivationPatch | Hook) and site not in network.units:
            raise InputError(f"The site {site} has no module of its own for a {kind}. Use an ActivationPatch.")
    if isinstance(edit, ActivationPatch) and _by_feature(edit) and any(site.part == "pattern" for site in edit.sites):
        raise InputError("A pattern has no fixed width. Patch it from a donor's run with one strength, or use a Hook.")
    if isinstance(edit, LowRankBlend) and edit.rank < 1:
        raise InputError(f"A LowRankBlend takes a rank of at least 1, not {edit.rank}.")
    if edit.donor is None and not isinstance(edit, Hook):
        raise InputError(f"The {kind} needs a donor.")
    donor = edit.donor.checkpoint if isinstance(edit.donor, OtherPrompt) else edit.donor
    if isinstance(donor, Checkpoint):
        refuse_thickets(donor)
        ours, theirs = (
            (net.blocks, net.heads, *next(net.units[EMBEDDING].parameters()).shape, str(net.device))
            for net in (network, donor.network)
        )
        if ours != theirs:
            raise InputError(
                f"The donor '{donor.name}' does not fit: its blocks, heads, vocabulary, width and device are "
                f"{theirs}, and the recipient's {ours}."
            )
    if isinstance(edit, Gates) and edit.values.shape != (shape := (len(prompts), len(edit.sites), len(ROLES))):
        raise InputError(f"Gates need a value for each prompt, site and role: shape {shape}.")
    if isinstance(edit.donor, OtherPrompt):
        length = len(edit.donor.prompt.ids)
        if uneven := [prompt for prompt in prompts if len(prompt.ids) != length]:
            raise InputError(
                f"The donor prompt has {length} tokens and '{uneven[0].key}' has {len(uneven[0].ids)}. "
                "Positions can be matched only between prompts of one length."
            )


def _by_feature(patch: ActivationPatch) -> bool:
    return patch.subspace is not None or isinstance(patch.donor, Tensor) or bool(getattr(patch.strength, "ndim", 0))


def check_length(checkpoint: Checkpoint, positions: int) -> None:
    if (limit := checkpoint.network.max_positions) and positions > limit:
        raise InputError(
            f"The prompt and its completion need {positions} positions, and '{checkpoint.name}' has {limit}. "
            "Lower --max-new-tokens or shorten the prompt."
        )
