"""A run's edits, checked and sorted by where they act."""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from entrance_lens.engine.blend import blend, blend_low_rank, blend_neurons, blended_in_place, shift_at_random
from entrance_lens.engine.budget import BLEND_SHARE, free_bytes, is_out_of_memory
from entrance_lens.engine.edits import (
    ActivationPatch,
    Edit,
    ForcedPrefix,
    Gates,
    Hook,
    LowRankBlend,
    ModuleSwap,
    NeuronSwap,
    OtherPrompt,
    RandomShift,
    Record,
    SiteEdit,
    Temperature,
    WeightBlend,
    at_positions,
    in_its_prompts,
)
from entrance_lens.engine.forest import Forest
from entrance_lens.engine.prompts import Prompt, role_indices
from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint, refuse_thickets
from entrance_lens.models.parts import Network, Unit
from entrance_lens.models.sites import EMBEDDING, UNEMBEDDING, Site
from entrance_lens.tasks.format import MIN_TEMPERATURE
from entrance_lens.tasks.roles import ROLES, Role

Donor = Checkpoint | OtherPrompt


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


def _check_prompts(wanted: object, count: int) -> None:
    is_a_run = isinstance(wanted, range) and wanted.step == 1 and 0 <= wanted.start < wanted.stop <= count
    if wanted is not None and not is_a_run:
        raise InputError(f"An edit's `prompts` are a range of consecutive ones, within range({count}). Got {wanted!r}.")


def _by_feature(patch: ActivationPatch) -> bool:
    return patch.subspace is not None or isinstance(patch.donor, Tensor) or bool(getattr(patch.strength, "ndim", 0))


def check_length(checkpoint: Checkpoint, positions: int) -> None:
    if (limit := checkpoint.network.max_positions) and positions > limit:
        raise InputError(
            f"The prompt and its completion need {positions} positions, and '{checkpoint.name}' has {limit}. "
            "Lower --max-new-tokens or shorten the prompt."
        )


class Plan:
    def __init__(self, checkpoint: Checkpoint, edits: Sequence[Edit], prompts: Sequence[Prompt]) -> None:
        self.checkpoint = checkpoint
        self.edits = edits
        self.prompts = prompts
        self.swaps: dict[Site, list[ModuleSwap | Gates]] = {}
        self.replaced: dict[Site, Unit] = {}
        """Where a swap covers every role, the recipient's module need not run at all."""
        self.taken: set[Site] = set()
        """Sites that one swap takes over wholly, for every role that is still to come."""
        self.patches: dict[Site, list[tuple[ActivationPatch | Hook, int | None]]] = {}
        """Each with its variant, where several run together."""
        self.donors: dict[Donor, set[Site]] = {}
        """The runs that patches draw on, and the sites wanted from each."""
        self.temperatures = [edit for edit in edits if isinstance(edit, Temperature)]
        self.at_roles = [edit for edit in edits if isinstance(edit, ActivationPatch | Hook | ModuleSwap | Temperature)]
        self.forced = _forced_tokens(edits, prompts)
        """For each prompt, the tokens that its completions must start with."""
        edited: list[Site] = []
        for edit in edits:
            _check_prompts(getattr(edit, "prompts", None), len(prompts))
            if isinstance(edit, Temperature | ForcedPrefix):
                continue
            check_edit(edit, checkpoint.network, prompts)
            edited += edit.sites
            for site in dict.fromkeys(edit.sites):
                if isinstance(edit, ModuleSwap) and set(edit.roles) == set(ROLES) and edit.positions is None:
                    self.replaced[site] = edit.donor.network.units[site]
                    self.swaps.pop(site, None)
                elif isinstance(edit, ModuleSwap | Gates):
                    self.swaps.setdefault(site, []).append(edit)
                elif isinstance(edit, ActivationPatch | Hook):
                    self.patches.setdefault(site, []).append((edit, None))
                    if not isinstance(edit.donor, Tensor | None):
                        self.donors.setdefault(edit.donor, set()).add(site)
            if isinstance(edit, WeightBlend | RandomShift) and UNEMBEDDING in edit.sites:
                edited.append(EMBEDDING)  # They may be tied.
        if any(edit.value < MIN_TEMPERATURE for edit in self.temperatures):
            raise InputError(f"A temperature must be above 0, and at least {MIN_TEMPERATURE:g}.")
        depth = checkpoint.network.depth
        patched = self.patches.keys() - self.swaps.keys()
        self.changes_weights = bool(self.replaced) or any(isinstance(e, WeightBlend | RandomShift) for e in edits)
        at_stream = {
            site for site in patched if site.part == "residual" or (site == EMBEDDING and not self.changes_weights)
        }
        self.last_unedited = min(depth(site) - (site not in at_stream) for site in [*edited, UNEMBEDDING])
        """The last block whose output, before any patch to it, is the unedited run's. The embedding is block -1."""

    @classmethod
    def together(cls, plans: Sequence["Plan"]) -> "Plan":
        """One plan for copies of the tokens, each of which gets its own variant's patches."""
        if len(plans) == 1:
            return plans[0]
        joint = copy.copy(plans[0])
        joint.patches = {}
        joint.donors = {}
        for variant, plan in enumerate(plans):
            for site, patches in plan.patches.items():
                joint.patches.setdefault(site, []).extend((patch, variant) for patch, _ in patches)
            for donor, sites in plan.donors.items():
                joint.donors.setdefault(donor, set()).update(sites)
        return joint

    @property
    def only_patches(self) -> bool:
        return not (self.changes_weights or self.swaps or self.temperatures)

    @property
    def attention_modules(self) -> int:
        """How many keep keys and values, at most."""
        swapped = sum(len(swaps) for site, swaps in self.swaps.items() if site.part == "attention")
        return self.checkpoint.network.blocks * (1 + len(self.donors)) + swapped

    def changes(self, forest: Forest) -> Bool[np.ndarray, " node"]:
        """The nodes whose logits may differ from the unedited run's."""
        acts = forest.has_role([role for edit in self.at_roles for role in edit.roles]) | self.changes_weights
        for edit in self.edits:
            if isinstance(edit, Gates):
                acts |= (edit.values != 0).any(dim=1).cpu().numpy()[forest.prompts, forest.roles]
        return acts if self.last_unedited == self.checkpoint.network.blocks - 1 else forest.below(acts)

    def only_at(self, roles: Collection[Role]) -> "Plan":
        """For tokens that will have no other roles. Edits that cannot act stop, and so do modules with no share."""
        over = [edit for edit in self.at_roles if not set(edit.roles) & set(roles)]
        plan = Plan(self.checkpoint, [edit for edit in self.edits if edit not in over], self.prompts)
        shares = {edit: _shares(edit, roles) for edit in plan.edits if isinstance(edit, ModuleSwap | Gates)}
        for site, swaps in list(plan.swaps.items()):
            if len(swaps) == 1 and (share := shares[swaps[0]][site]) == {0}:
                del plan.swaps[site]
            elif len(swaps) == 1 and share == {1}:
                plan.taken.add(site)
        return plan

    def network(self) -> Network:
        """The network with the weight edits applied. Its twins are freed when the caller drops it."""
        network = self.checkpoint.network
        try:
            for edit in self.edits:
                network = _with_weight_edit(network, edit)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"{network.device} has no room for the blended weights beside both checkpoints. Use --dtype bfloat16, "
                "or spread the models with --device-map."
            ) from None
        return network.replacing(self.replaced)

    @contextmanager
    def networks(self) -> Iterator[tuple[Network, Network]]:
        """The edited network, and the unedited one, for work that runs only the first and so can do without a twin."""
        large = self._blend_without_room()
        if large is None:
            yield self.network(), self.checkpoint.network
            return
        in_blocks = [site for site in large.sites if site.block is not None]
        outside = [site for site in large.sites if site.block is None]
        with blended_in_place(self.checkpoint.network, large.donor.network, in_blocks, large.alpha) as unedited:
            edited = blend(self.checkpoint.network, large.donor.network, outside, large.alpha)
            yield edited.replacing(self.replaced), unedited

    def _blend_without_room(self) -> WeightBlend | None:
        """Only a plain blend, where no other edit moves weights or reads the recipient's."""
        network = self.checkpoint.network
        moves = [edit for edit in self.edits if isinstance(edit, WeightBlend | RandomShift)]
        if len(moves) != 1 or type(moves[0]) is not WeightBlend or moves[0].alpha in (0, 1):
            return None
        if self.donors or any(getattr(edit, "donor", None) is self.checkpoint for edit in self.edits):
            return None
        size = sum(weight.nbytes for site in moves[0].sites for weight in network.units[site].parameters())
        return moves[0] if size > BLEND_SHARE * free_bytes(network.device) and not network.is_spread else None

    @cached_property
    def prompt_lengths(self) -> Int[Tensor, " prompt"]:
        return torch.tensor([len(prompt.ids) for prompt in self.prompts], device=self.checkpoint.network.device)

    def reached(
        self, step_roles: Int[np.ndarray, "row step"], firsts: Int[np.ndarray, " row"], places: Int[np.ndarray, " row"]
    ) -> Bool[np.ndarray, "row edit"]:
        """Whether each row has a position at which each role-bound edit acts.

        `firsts` has the position that predicts each row's first token, and `places` its prompt's in the call.
        """
        lengths = np.array([len(self.prompts[place].ids) for place in places], dtype=np.int64)
        reached = np.ones((len(step_roles), len(self.at_roles)), dtype=bool)
        for index, edit in enumerate(self.at_roles):
            wanted = getattr(edit, "positions", None)
            ends = lengths[:, None]
            if wanted is None and Role.PROMPT in edit.roles:
                continue
            at_steps = at_positions(wanted, firsts[:, None] + np.arange(step_roles.shape[1]), ends)
            reached[:, index] = (at_steps & np.isin(step_roles, role_indices(edit.roles))).any(axis=1)
            if Role.PROMPT in edit.roles:
                before = np.arange(lengths.max(initial=0))
                reached[:, index] |= (at_positions(wanted, before, ends) & (before < ends - 1)).any(axis=1)
        return reached & self._are_for(places)

    def missed(
        self, reached: Bool[np.ndarray, "row edit"], places: Int[np.ndarray, " row"]
    ) -> Bool[np.ndarray, " row"]:
        """Whether an edit that is for a row's prompt never acts in that row."""
        return np.any(self._are_for(places) & ~reached, axis=1)

    def _are_for(self, places: Int[np.ndarray, " row"]) -> Bool[np.ndarray, "row edit"]:
        by_edit = [in_its_prompts(edit, places) for edit in self.at_roles]
        return np.array(by_edit, dtype=bool).reshape(len(by_edit), len(places)).T

    def require_fired(self, reached: Sequence[Bool[np.ndarray, "_ edit"]]) -> None:
        for index, edit in enumerate(self.at_roles):
            if reached and not any(rows[:, index].any() for rows in reached):
                if positions := getattr(edit, "positions", None):
                    raise NeverFired(
                        f"The {type(edit).__name__} never fired: no token at {list(positions)} is read with one of its "
                        "roles. A completion's last token is only predicted."
                    )
                raise NeverFired(
                    f"The {type(edit).__name__} never fired: no position had the role "
                    f"{' or '.join(edit.roles)}. Choose a role that this format reaches."
                )


def _with_weight_edit(network: Network, edit: Edit) -> Network:
    if isinstance(edit, LowRankBlend):
        return blend_low_rank(network, edit.donor.network, edit.sites, edit.alpha, edit.rank, edit.seed)
    if isinstance(edit, NeuronSwap):
        return blend_neurons(network, edit.donor.network, edit.sites, edit.alpha, edit.neurons)
    if isinstance(edit, WeightBlend):
        return blend(network, edit.donor.network, edit.sites, edit.alpha)
    if isinstance(edit, RandomShift):
        return shift_at_random(network, edit.donor.network, edit.sites, edit.alpha, edit.seed)
    return network


def _shares(swap: ModuleSwap | Gates, roles: Collection[Role]) -> dict[Site, set[float]]:
    """By site, the shares that the donor may have at a token of these roles."""
    if isinstance(swap, Gates):
        values = swap.values[:, :, role_indices(list(roles))].cpu()
        return {site: set(values[:, swap.sites.index(site)].unique().tolist()) for site in swap.sites}
    everywhere = set(roles) <= set(swap.roles) and swap.positions is None
    return {site: {1.0} if everywhere else {0.0, 1.0} for site in swap.sites}


def _forced_tokens(edits: Sequence[Edit], prompts: Sequence[Prompt]) -> list[tuple[int, ...]]:
    prefixes = [edit.text for edit in edits if isinstance(edit, ForcedPrefix)]
    if not prefixes:
        return [()] * len(prompts)
    columns = [[prefix] * len(prompts) if isinstance(prefix, str) else prefix for prefix in prefixes]
    if any(len(column) != len(prompts) for column in columns):
        raise InputError(f"A ForcedPrefix takes one text, or one for each of the {len(prompts)} prompts.")
    return [_joined(prompt, parts) for prompt, *parts in zip(prompts, *columns, strict=True)]


def _joined(prompt: Prompt, parts: Sequence[str | tuple[int, ...]]) -> tuple[int, ...]:
    if len(parts) == 1 and not isinstance(parts[0], str):
        return parts[0]
    text = "".join(part if isinstance(part, str) else prompt.codec.decode(part) for part in parts)
    return prompt.encode([text.rstrip(" ")], ahead=prompt.ahead)[0]
