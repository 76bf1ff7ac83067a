"""The map on traces of 1,000 tokens with 30 nats of idle change, where the truth is known.

    python benchmarks/long_traces.py [--problems 64] [--samples 8] [--seeds 3]

The two checkpoints are built by hand, and are Markov chains. Each writes about 1,000 idle words, and then one of four
solutions or a wrong answer. They differ in two MLPs: block 1 changes the odds of the idle words, and block 2 narrows
the choice. Exits 1 unless, in every seed, block 2 gets 85% of the lost coverage and block 1's interval includes zero.
"""

import argparse
import math
import sys
from typing import Any, ClassVar

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import entrance_lens as el
from entrance_lens.progress import silenced
from entrance_lens.stats.intervals import ratio

DECOY, CAUSE = 1, 2
STAGES, WORDS_A_STAGE = 25, 40
"""The idle words come in stages, each with two words. So their number varies far less than with one stage."""
IDLE_NATS, LEAST_SHARE = 30, 0.85
SOLUTIONS, WRONG, CUE, END = ["A", "B", "C", "D"], "X", "So", "<end>"
NARROWING = {"A": 3.0, "C": -1.0, "D": -2.0}
"""What RL adds to the choice's logits."""
IDLE = [[f"{word}{chr(ord('a') + stage)}." for word in ("h", "m")] for stage in range(STAGES)]
OF_PROMPTS = ["<unknown>", "+", "=", *"0123456789"]
WORDS = [*OF_PROMPTS, END, CUE, *SOLUTIONS, WRONG, *(word for stage in IDLE for word in stage)]
STATES = STAGES + 2
"""The stream holds the stage, or that the choice comes next, or the end. It has two more places for the updates."""
IDLE_SHIFT, CHOICE_SHIFT, WIDTH = STATES, STATES + 1, 32
FAINT = 1e-3
"""What an update writes to the stream. The unembedding enlarges it again, so that it leaves the norm alone."""


class Choice:
    format: ClassVar[dict[str, Any]] = {"sampling": {"temperature": 1.0, "top_p": 1.0}}

    def generate(self, rng: Any) -> dict[str, str]:
        return {"problem": " ".join(str(rng.randrange(10**6)))}

    def solutions(self, row: dict[str, Any]) -> list[str]:
        return SOLUTIONS

    def correct(self, row: dict[str, Any], completion: str) -> bool:
        return completion.split()[-1] in SOLUTIONS


def tokenizer() -> Any:
    words = Tokenizer(models.WordLevel({f"▁{word}": place for place, word in enumerate(WORDS)}, "▁<unknown>"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"▁{END}")


@torch.no_grad()
def checkpoint(*, is_rl: bool) -> Any:
    shape = {"hidden_size": WIDTH, "intermediate_size": 1, "num_hidden_layers": 3, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), head_dim=2, eos_token_id=WORDS.index(END), max_position_embeddings=4096, **shape
    )
    model = transformers.LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    embedding, logits, place = model.model.embed_tokens.weight, model.lm_head.weight, WORDS.index
    logits[:, :STATES] = -30
    embedding[: len(OF_PROMPTS), 0] = embedding[place(CUE), STAGES] = 1
    for stage, words in enumerate(IDLE):
        following = IDLE[stage + 1] if stage + 1 < STAGES else [CUE]
        embedding[list(map(place, words)), stage] = 1
        logits[list(map(place, words)), stage] = math.log((1 - 1 / WORDS_A_STAGE) / 2)
        logits[list(map(place, following)), stage] = math.log(1 / WORDS_A_STAGE / len(following))
    choices = list(map(place, [*SOLUTIONS, WRONG]))
    embedding[choices, STAGES + 1] = 1
    logits[choices, STAGES] = logits[place(END), STAGES + 1] = 0

    tilt = math.acosh(math.exp(IDLE_NATS / (STAGES * WORDS_A_STAGE)))  # Of two even words, each then loses its share.
    for first, second in IDLE:
        logits[place(first), IDLE_SHIFT], logits[place(second), IDLE_SHIFT] = tilt / FAINT, -tilt / FAINT
    for word, shift in NARROWING.items():
        logits[place(word), CHOICE_SHIFT] = shift / FAINT
    logits /= math.sqrt(WIDTH)  # What a norm makes of a stream with a single 1.
    for block, reads, writes in ((DECOY, slice(STAGES), IDLE_SHIFT), (CAUSE, STAGES, CHOICE_SHIFT)):
        mlp = model.model.layers[block].mlp
        mlp.gate_proj.weight[0, reads] = mlp.up_proj.weight[0, reads] = 1 / math.sqrt(WIDTH)
        mlp.down_proj.weight[writes, 0] = is_rl * FAINT / torch.nn.functional.silu(torch.tensor(1.0))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", type=int, default=64)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=3)
    settings = vars(parser.parse_args())
    seeds, is_recovered = range(settings.pop("seeds")), True
    pair, settings = (checkpoint(is_rl=False), checkpoint(is_rl=True)), settings | {"max_new_tokens": 2500}
    for seed in seeds:
        with silenced():
            found = el.attribute(*pair, tokenizer=tokenizer(), task=Choice(), seed=seed, device="cpu", **settings)
        by_block = found.values.T.groupby("block").sum().T
        cause, decoy = (ratio(by_block[block], found.gap) for block in (CAUSE, DECOY))
        samples = found.source[0].table("samples")
        print(
            f"seed {seed}: {samples['tokens'].mean():.0f} tokens a sample, a gap of {found.total:+.2f} solutions; "
            f"the cause gets {cause:.0%}, and the decoy {decoy:.0%}",
            flush=True,
        )
        is_recovered &= cause.estimate >= LEAST_SHARE and not decoy.excludes_zero
    sys.exit(not is_recovered)


if __name__ == "__main__":
    main()
