"""Tiny checkpoint pairs of every supported family, built offline.

The base has briefly learnt all solutions of a few problems, and the "RL" checkpoint then one solution of each,
so both solve problems and there is a coverage gap to attribute. Norm gains are random, so a skipped norm shows.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from entrance_lens.drawing.layout import plot
from entrance_lens.hooks import (
    ENTRANCE,
    ROLES,
    ActivationPatch,
    ForcedPrefix,
    Gates,
    ModuleSwap,
    RandomShift,
    Role,
    Sampling,
    Site,
    Temperature,
    WeightBlend,
    branches,
    logit_mix,
    make_prompt,
)
from entrance_lens.measuring.cases import Case
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.sites import UNEMBEDDING
from entrance_lens.probes.built_in import BUILT_IN
from entrance_lens.report import telling
from entrance_lens.report.page import Drawn
from entrance_lens.tasks.countdown.puzzles import Countdown, Puzzle
from entrance_lens.tasks.format import Format

SAMPLING = Sampling(temperature=1.0, top_p=1.0, max_new_tokens=16)
FORMAT = Format(name="tiny", style="expression", prompt="With {numbers} make {target}:", stop="\n", sampling=SAMPLING)
TASK = Countdown(FORMAT)
PROBLEMS = [Puzzle((30, 20, 7), 43), Puzzle((4, 45, 2), 51), Puzzle((2, 3, 4), 9), Puzzle((6, 2, 5), 8)]
BLOCKS = 3

_SHAPE = {"hidden_size": 32, "num_hidden_layers": BLOCKS, "num_attention_heads": 4}
_GROUPED = _SHAPE | {"intermediate_size": 48, "num_key_value_heads": 2}
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_ROPE_BY_LAYER = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "default", "rope_theta": 10_000.0},
}
CONFIGS = {
    "llama": _GROUPED,
    "qwen2": _GROUPED | _WINDOW | {"use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": _GROUPED | {"head_dim": 16},
    "olmo2": _GROUPED,
    "olmo3": _GROUPED | _WINDOW | {"rope_parameters": _ROPE_BY_LAYER},
    "gemma2": _GROUPED | _WINDOW | {"head_dim": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gpt2": _SHAPE | {"n_positions": 512, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": _SHAPE | {"intermediate_size": 48},
}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
_DELTA_NET = _GROUPED | {
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
_GEMMA4 = _GROUPED | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "vocab_size_per_layer_input": 300}
NEWER_IN_THE_TABLE = {
    "granite": _GROUPED | {"residual_multiplier": 0.5, "embedding_multiplier": 3.0, "logits_scaling": 0.7},
    "ministral3": _GROUPED | {"head_dim": 8},
    "glm4": _GROUPED | {"head_dim": 8},
    "qwen3_moe": _GROUPED | _MOE,
}
WITH_THEIR_OWN_FORWARD = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _MOE,
    "qwen3_next": _DELTA_NET | _MOE,
    "gpt_oss": _GROUPED | _WINDOW | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        "final_logit_softcapping": 3.0,
    },
    "nemotron_h": _GROUPED
    | _ROUTED
    | {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "mlp", "attention", "moe"],
        "moe_shared_expert_intermediate_size": 16,
        **dict.fromkeys(("head_dim", "mamba_head_dim", "ssm_state_size", "chunk_size"), 8),
        "mamba_num_heads": 4,
        "n_groups": 2,
    },
    "phi": _GROUPED,  # Its attention and MLP read one norm.
    "deepseek_v3": _GROUPED
    | _ROUTED
    | {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "v_head_dim"), 8),
        "qk_rope_head_dim": 4,
    },
}
EVERY_CONFIG = CONFIGS | NEWER_IN_THE_TABLE | WITH_THEIR_OWN_FORWARD


@dataclass(frozen=True)
class Pair:
    base: Checkpoint
    rl: Checkpoint

    @property
    def prompts(self):
        return [make_prompt(TASK, problem, self.rl.codec) for problem in PROBLEMS]

    @property
    def cases(self):
        return [Case(TASK, problem, self.rl.codec) for problem in PROBLEMS]

    @property
    def trees(self):
        return [case.solution_tree for case in self.cases]


def byte_tokenizer(corpus=("With 1, 2 make 3: (1 + 2) * 3 - 4 / 5\n",), *, single_digits=True):
    tokenizer = Tokenizer(models.BPE())
    splitters = [pre_tokenizers.Digits(individual_digits=True)] if single_digits else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splitters, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=single_digits)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=290, special_tokens=["<|endoftext|>", "<s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


def random_model(family, seed=0, **changes):
    torch.manual_seed(seed)
    ids = {"vocab_size": 300, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **(EVERY_CONFIG[family] | ids | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.add_(0.2 * torch.randn_like(weight))
    return model


def save(model, folder: Path, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder


def build_pair(family, folder: Path, *, wide=False):
    """A wide pair's heads have 16 values, the least that FlexAttention takes on a GPU."""
    changes = {"hidden_size": 64} | ({"head_dim": 16} if "head_dim" in CONFIGS[family] else {})
    model, tokenizer = random_model(family, **(changes if wide else {})), byte_tokenizer()
    texts = [[TASK.prompt(p) + solution.text + "\n" for solution in TASK.solutions(p)[:10]] for p in PROBLEMS]
    _fit(model, tokenizer, [text for own in texts for text in own], steps=220, rate=8e-3)
    save(model, folder / "base", tokenizer)
    _fit(model, tokenizer, [own[0] for own in texts], steps=10, rate=1e-3)
    save(model, folder / "rl", tokenizer)


def _fit(model, tokenizer, texts, steps, rate):
    """The rate ends at zero. Otherwise the last steps' noise, which differs by processor, decides what is learnt."""
    rows = [torch.tensor(ids) for ids in tokenizer(texts)["input_ids"]]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / steps)))
    for _ in range(steps):
        batch = labels[torch.randperm(len(labels))[:12]]
        model(batch.clamp(min=0), attention_mask=batch >= 0, labels=batch).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def unsaved(table, stem):
    """In place of `save_figure`: the table is drawn, and nothing is laid out or written."""
    plot(table)
    return Drawn("", "", [])


@torch.no_grad()
def plain_logits(model, prompt, continuation):
    """The logits that predict each token of the continuation, from one ordinary forward pass."""
    ids = torch.tensor([[*prompt.ids, *continuation[:-1]]], device=model.device)
    return model(ids, attention_mask=torch.ones_like(ids)).logits[0, len(prompt.ids) - 1 :].float().cpu()


def plain_logprobs(model, tree):
    tables = (plain_logits(model, tree.prompt, ids).log_softmax(-1) for ids in tree.continuations)
    return torch.stack([t[range(len(ids)), ids].sum() for t, ids in zip(tables, tree.continuations, strict=True)])


EDITS = {
    "none": lambda base: [],
    "entrance patch": lambda base: [ActivationPatch(base, [Site("residual", 1)], ENTRANCE)],
    "prompt patch": lambda base: [ActivationPatch(base, [Site("residual", 0)], [Role.PROMPT])],
    "head patch": lambda base: [ActivationPatch(base, [Site("head", 1, 3)])],
    "module swap": lambda base: [ModuleSwap(base, branches([0, 2]), [Role.SECOND_OPENING, Role.FIRST_OPERAND])],
    "gates": lambda base: [Gates(base, branches([1]), torch.rand(4, 2, len(ROLES), generator=torch.manual_seed(0)))],
    "weight blend": lambda base: [WeightBlend(base, [*branches([1]), UNEMBEDDING], 0.5)],
    "random shift": lambda base: [RandomShift(base, branches([2]), 0.5, seed=1)],
    "forced prefix": lambda base: [ForcedPrefix([" 7 *", " 45 +", "", " (6"])],
    "composed": lambda base: [
        WeightBlend(base, branches([0]), 0.4),
        ModuleSwap(base, branches([0, 1]), ENTRANCE),
        ActivationPatch(base, [Site("mlp", 2)], strength=0.5),
        logit_mix(base, 0.3, [Role.LATER_CHOICE]),
        Temperature(2.5, ENTRANCE),
        ForcedPrefix(" "),
    ],
}


def draw_only(patch, *names):
    """Of the built-in figures. The user's are all drawn."""
    sections = telling.sections
    left_out = {plot.name for probe in BUILT_IN.values() for plot in probe.plots} - set(names)

    def fewer(run):
        kept = {title: [plot for plot in plots if plot.name not in left_out] for title, plots in sections(run).items()}
        return {title: plots for title, plots in kept.items() if plots}

    patch.setattr(telling, "sections", fewer)
