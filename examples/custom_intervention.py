"""One patch, three ways: the base's MLP output into RL at the entrance. Needs the interop extra."""

import nnsight
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import entrance_lens as el
from entrance_lens import hooks

base, rl = (el.load_checkpoint(f"organism:{name}", device="cpu") for name in ("base", "rl"))
task, name = el.Countdown(el.load_format("steps")), "blocks.5.hook_mlp_out"
prompt = hooks.make_prompt(task, el.Puzzle((2, 3, 5, 7), 17), rl)
(entrance,) = prompt.encode([" 7 +"])

# Here positions are named by their role, so the same edit serves any prompt, and sampling too.
patch = hooks.ActivationPatch(base, [name], roles=hooks.ENTRANCE)
unedited, ours = (
    hooks.score(rl, [hooks.Tree(prompt, [entrance])], hooks.Sampling(), edits=e)[0] for e in ([], [patch])
)

# The other two take indices: the entrance is predicted at the last two positions.
ids = torch.tensor([prompt.ids + entrance[:-1]])


def plain(checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint.model.name_or_path)


def logprob(logits):
    return logits[0, -2:].log_softmax(-1)[[0, 1], entrance].sum().item()


def from_donor(activation, hook):
    activation[:, -2:] = cache[name][:, -2:]


donor, recipient = (
    TransformerBridge.boot_transformers(
        c.model.name_or_path, hf_model=plain(c), tokenizer=c.codec.tokenizer, device="cpu"
    )
    for c in (base, rl)
)
_, cache = donor.run_with_cache(ids)
with_lens = logprob(recipient.run_with_hooks(ids, fwd_hooks=[(name, from_donor)]))

donor, recipient = (
    nnsight.TransformersModel(plain(c), task="text-generation", tokenizer=c.codec.tokenizer) for c in (base, rl)
)
with donor.trace(ids):
    donated = donor.model.layers[5].mlp.output.save()
with recipient.trace(ids):
    recipient.model.layers[5].mlp.output[:, -2:] = donated[:, -2:]
    logits = recipient.lm_head.output.save()

found = {"entrance-lens": ours.logprobs.item(), "TransformerLens": with_lens, "nnsight": logprob(logits)}
print(f"log P(7 +) is {unedited.logprobs.item():.4f} in RL. With the patch:", found)
