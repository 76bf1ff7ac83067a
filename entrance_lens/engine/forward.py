"""One forward pass under a plan. Scoring and sampling both go through it, with different attention."""

import copy
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recomputed

from entrance_lens.engine.edits import (
    ActivationPatch,
    Gates,
    Hook,
    HookTokens,
    ModuleSwap,
    OtherPrompt,
    at_positions,
    in_its_prompts,
)
from entrance_lens.engine.forest import Forest, Tokens
from entrance_lens.engine.plan import Donor, Plan
from entrance_lens.engine.prompts import has_role
from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.parts import Attend, AttentionBranch, Heads, MlpBranch, Network, Positions, Unit
from entrance_lens.models.sites import EMBEDDING, FINAL_NORM, INSIDE, UNEMBEDDING, Part, Site

Attention = Callable[[Hashable, Heads], Tensor]
"""Attention for a pass's tokens. The first argument names whose keys and values these are."""

MLP_TOKENS = 8192
"""An MLP takes at most so many at once, since its neurons are most of what a long trace would hold."""
_PROJECTED = ("queries", "keys", "values")


def no_attention(owner: Hashable, heads: Heads) -> Tensor:
    raise AssertionError("This site has no attention, or the model runs its own.")


class Pass:
    """Runs the embedding and the blocks when it is made. Logits are made later, for chosen tokens only."""

    def __init__(
        self,
        plan: Plan,
        network: Network,
        tokens: Tokens,
        attention: Attention,
        keep: Collection[Site] = (),
        *,
        donors: Mapping[Donor, "Pass"] | None = None,
        needs_logits: bool = True,
        recompute: bool = False,
        token_gates: Mapping[Site, Float[Tensor, "token 1"]] = {},
    ) -> None:
        """`donors` holds their passes, if these are made already. With `recompute`, the backward pass runs each block
        again, and only the streams between blocks are kept for it. `token_gates` are added to the plan's `Gates`."""
        self.plan = plan
        self.network = network
        self.tokens = tokens
        self.keep = keep
        self.token_gates = token_gates
        self.positions = Positions(tokens.positions, tokens.are_long)
        self.kept: dict[Site, Tensor] = {}
        if donors is None:
            donors = {donor: donor_pass(donor, tokens, attention, sites) for donor, sites in plan.donors.items()}
        self.donors = donors
        self._inside = {(site.part, site.block) for site in (*plan.patches, *keep)}
        end = network.blocks if needs_logits else min(max(map(network.depth, keep)) + 1, network.blocks)
        self.stream = self._through_blocks(attention, end, recompute=recompute)

    def _through_blocks(self, attention: Attention, end: int, *, recompute: bool) -> Float[Tensor, "token d_model"]:
        visit = partial(self._visit, attention=attention)
        stream, start = self._start()
        for block in range(start, end):
            if recompute:
                stream = recomputed(self.network.run_block, stream, visit, block, use_reentrant=False)
            else:
                stream = self.network.run_block(stream, visit, block)
        return stream

    def _start(self) -> tuple[Tensor, int]:
        """The stream, and the block that it goes into."""
        return self._visit(EMBEDDING, self.tokens.ids), 0

    def read(
        self, rows: Int[Tensor, " row"], *, logits: bool = True, samples: Int[Tensor, " row"] | None = None
    ) -> dict[Site, Tensor]:
        """The final norm's output for these tokens, and their logits. `samples` says how many will draw from each."""
        reader = copy.copy(self)
        reader.tokens = replace(self.tokens.take(rows), nodes=None, samples=samples)
        reader.kept = {}
        reader.keep = (FINAL_NORM, UNEMBEDDING)
        reader.donors = {}
        for donor, sites in self.plan.donors.items():
            if FINAL_NORM in sites or UNEMBEDDING in sites:
                reader.donors[donor] = copy.copy(self.donors[donor])
                nodes = rows if self.tokens.nodes is None else self.tokens.nodes[rows]
                reader.donors[donor].kept = self.donors[donor].read(nodes, logits=logits)
        normed = reader._visit(FINAL_NORM, self.stream.index_select(0, rows))
        if logits:
            reader._visit(UNEMBEDDING, normed)
        return reader.kept

    def temperatures(self, rows: Int[Tensor, " row"], usual: float) -> Float[Tensor, " row"] | None:
        """For the draw after each of these tokens, or None if no edit sets any."""
        if not self.plan.temperatures:
            return None
        tokens = self.tokens.take(rows)
        found = torch.full(rows.shape, usual, device=rows.device)
        for edit in self.plan.temperatures:
            here = has_role(tokens.roles, edit.roles) & in_its_prompts(edit, tokens.prompts)
            found = torch.where(here, edit.value, found)
        return found

    def _visit(self, site: Site, given: Tensor, attention: Attention = no_attention) -> Tensor:
        """A site's output: the recipient's, mixed with each swap's by that one's gate, and then patched and kept."""
        if site.part in ("middle", "residual"):
            return self._finish(site, given)
        is_taken = site in self.plan.taken and not self._looks_inside(site)
        gates = {} if is_taken else self._gates(site)
        by_token = self._picks_tokens(site) and not any(gate.requires_grad for gate in gates.values())
        if is_taken:
            (swap,) = self.plan.swaps[site]
            output = self._call(swap.donor.network.units[site], site, given, swap, attention)
        elif by_token and len(gates) == 1:
            (gate,) = gates.values()
            output = self._recipients_where(gate != 1, site, given)
        else:
            output = self._call(self.network.units[site], site, given, None, attention)
        for swap, gate in gates.items():
            unit = swap.donor.network.units[site]
            if not by_token:
                theirs = self._call(unit, site, given, swap, attention)
                output = output.float().lerp(theirs.float(), gate[:, None])
            elif len(rows := gate.nonzero()[:, 0]):
                theirs = self._call(unit, site, given[rows], swap, attention)
                output = output.float().index_copy(0, rows, output[rows].float().lerp(theirs.float(), gate[rows, None]))
        return self._finish(site, output.float() if site == UNEMBEDDING else output.to(self.network.dtype))

    def _picks_tokens(self, site: Site) -> bool:
        """Whether a swap's modules run only on the tokens that they have a share in. Attention needs all keys."""
        return site.part not in ("attention", "embedding") and not self._looks_inside(site)

    def _looks_inside(self, site: Site) -> bool:
        return any((part, site.block) in self._inside for part in INSIDE.get(site.part, ()))

    def _recipients_where(self, needed: Bool[Tensor, " token"], site: Site, given: Tensor) -> Tensor:
        """The recipient's output for the tokens that need it, and zeros for the others."""
        rows = needed.nonzero()[:, 0]
        output = self._call(self.network.units[site], site, given[rows], None, no_attention)
        return output.new_zeros(len(given), output.shape[1]).index_copy(0, rows, output)

    def _call(self, unit: Unit, site: Site, given: Tensor, owner: Hashable, attention: Attention) -> Tensor:
        """Run one site's modules. `owner` is the swap that they come from, or None for the recipient's.

        Only the recipient's are patched and recorded inside.
        """
        attend: Attend = partial(attention, (owner, site))
        if owner is None and self._looks_inside(site):
            if isinstance(unit, MlpBranch):
                given = self._finish(Site("mlp_input", site.block), given)
            if isinstance(unit, MlpBranch) and ("neurons", site.block) in self._inside:
                unit = unit.tapped(lambda values: self._finish(Site("neurons", site.block), values.to(given.device)))
            if isinstance(unit, AttentionBranch):
                attend = partial(self._attend_and_patch, site.block, attend)
            if isinstance(unit, AttentionBranch) and any((part, site.block) in self._inside for part in _PROJECTED):
                unit = unit.tapped(lambda part, values: self._finish(Site(part, site.block), values.to(given.device)))
        elif isinstance(unit, MlpBranch) and len(given) > MLP_TOKENS:
            return torch.cat([unit.run(part, self.positions, attend) for part in given.split(MLP_TOKENS)])
        return unit.run(given, self.positions, attend)

    def _attend_and_patch(self, block: int | None, attend: Attend, heads: Heads) -> Float[Tensor, "token head d_head"]:
        def side_by_side(part: Part, by_head: Tensor) -> Tensor:
            if (part, block) not in self._inside:
                return by_head
            return self._finish(Site(part, block), by_head.flatten(1)).view(by_head.shape)

        query = side_by_side("rotated_queries", heads.query)
        heads = replace(heads, query=query, key=side_by_side("rotated_keys", heads.key))
        if ("pattern", block) in self._inside:
            heads = replace(heads, at_pattern=partial(self._finish, Site("pattern", block)))
        mixed = attend(heads)
        if ("head", block) in self._inside:
            by_head = [self._finish(Site("head", block, head), z) for head, z in enumerate(mixed.unbind(1))]
            mixed = torch.stack(by_head, dim=1)
        return side_by_side("heads", mixed)

    def _gates(self, site: Site) -> dict[ModuleSwap | Gates, Float[Tensor, " token"]]:
        return {swap: self._gate(swap, site) for swap in self.plan.swaps.get(site, ())}

    def _gate(self, swap: ModuleSwap | Gates, site: Site) -> Float[Tensor, " token"]:
        """The donor's share in each token's output, from 0 to 1."""
        if isinstance(swap, ModuleSwap):
            return self._acts(swap, None).float()
        by_prompt_and_role = swap.values[:, swap.sites.index(site)].to(self.network.device, torch.float32)
        gate = by_prompt_and_role[self.tokens.prompts, self.tokens.roles]
        return gate + self.token_gates[site][:, 0] if site in self.token_gates else gate

    def _acts(self, edit: ActivationPatch | Hook | ModuleSwap, variant: int | None) -> Bool[Tensor, " token"]:
        here = has_role(self.tokens.roles, edit.roles)
        if isinstance(edit, ActivationPatch) and edit.prompts is not None:
            here = here & in_its_prompts(edit, self.tokens.prompts)
        if edit.positions is not None:
            here = here & at_positions(
                edit.positions, self.tokens.positions, self.plan.prompt_lengths[self.tokens.prompts]
            )
        return here if variant is None else here & (self.tokens.variants == variant)

    def _finish(self, site: Site, output: Tensor) -> Tensor:
        for patch, variant in self.plan.patches.get(site, ()):
            here = self._acts(patch, variant)
            if isinstance(patch, Hook):
                output = self._hooked(patch, site, output, here)
                continue
            value = patch.donor if isinstance(patch.donor, Tensor) else self._donors_value(patch.donor, site)
            patched = _patched(patch, site, output.float(), value.to(output.device, torch.float32))
            output = torch.where(here.view(-1, *[1] * (output.ndim - 1)), patched.to(output.dtype), output)
        if site in self.keep:
            self.kept[site] = output
        return output

    def _donors_value(self, donor: Donor, site: Site) -> Tensor:
        value = self.donors[donor].kept[site]
        return value if self.tokens.nodes is None else value[self.tokens.nodes]

    def _hooked(self, hook: Hook, site: Site, output: Tensor, here: Bool[Tensor, " token"]) -> Tensor:
        if not len(given := output[here]):
            return output
        if hook.donor is None and not hook.sees_tokens:
            changed = hook.function(given, site)
        else:
            theirs = None if hook.donor is None else self._donors_value(hook.donor, site).to(output)[here]
            columns = (self.tokens.positions, self.tokens.ids, self.tokens.roles, self.tokens.prompts)
            samples = None if self.tokens.samples is None else self.tokens.samples[here]
            tokens = HookTokens._make([*(column[here] for column in columns), theirs, samples])
            changed = hook.function(given, site, tokens)
        if changed is not None and (not isinstance(changed, Tensor) or changed.shape != given.shape):
            raise InputError(
                f"A hook at {site} must return None, or a tensor of the shape it got, {tuple(given.shape)}."
            )
        return output.index_put((here,), (given if changed is None else changed).to(output))


def as_read_by(donor: Donor, tokens: Tokens) -> tuple[Checkpoint, Tokens]:
    """The donor's checkpoint, and the tokens with its own prompt, if it has one."""
    if not isinstance(donor, OtherPrompt):
        return donor, tokens
    other = torch.tensor(donor.prompt.ids, device=tokens.ids.device)
    in_prompt = tokens.positions < len(other)
    return donor.checkpoint, replace(
        tokens, ids=torch.where(in_prompt, other[tokens.positions * in_prompt], tokens.ids)
    )


def donor_pass(donor: Donor, tokens: Tokens, attention: Attention, keep: Collection[Site]) -> Pass:
    """A checkpoint's own run, as far as the last site that is kept."""
    checkpoint, tokens = as_read_by(donor, tokens)

    def own_attention(owner: Hashable, heads: Heads) -> Tensor:
        return attention((donor, owner), heads)

    return Pass(Plan(checkpoint, (), ()), checkpoint.network, tokens, own_attention, keep, needs_logits=False)


def donor_passes(plans: Sequence[Plan], forest: Forest) -> dict[Donor, Pass]:
    """Each donor runs once for all plans, and only on the nodes that it patches and their ancestors."""
    passes = {}
    for donor in dict.fromkeys(donor for plan in plans for donor in plan.donors):
        patches = [
            e for plan in plans for e in plan.at_roles if isinstance(e, ActivationPatch | Hook) and e.donor is donor
        ]
        needed = forest.above(forest.has_role([role for patch in patches for role in patch.roles]))
        needed[0] = True
        needed |= any(site.part == "pattern" for patch in patches for site in patch.sites)  # So that widths agree.
        part = forest if needed.all() else forest.only(needed)
        passes[donor] = done = donor_pass(donor, part.tokens, part.attend, {s for p in patches for s in p.sites})
        if part is not forest:  # Any other node gets a neighbour's value, which no patch takes.
            nearest = torch.as_tensor(needed.cumsum() - 1, device=forest.device)
            done.tokens = forest.tokens
            done.stream = done.stream[nearest]
            done.kept = {site: value[nearest] for site, value in done.kept.items()}
    return passes


def _patched(patch: ActivationPatch, site: Site, output: Tensor, value: Tensor) -> Tensor:
    width = output.shape[-1]
    if (isinstance(patch.donor, Tensor) and value.shape != (width,)) or (
        patch.subspace is not None and patch.subspace.shape[1:] != (width,)
    ):
        raise InputError(f"A patch at {site} takes a vector of {width} values, and a subspace of [k, {width}].")
    if isinstance(patch.strength, Tensor) and patch.strength.shape not in ((), (width,)):
        raise InputError(f"A patch at {site} takes one strength, or one for each of its {width} features.")
    if patch.subspace is None:
        return torch.lerp(
            output, value, patch.strength.to(output) if isinstance(patch.strength, Tensor) else patch.strength
        )
    basis = torch.linalg.qr(patch.subspace.to(output).T).Q
    return output + patch.strength * ((value - output) @ basis) @ basis.T
