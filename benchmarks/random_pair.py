"""Save two checkpoints of a real model's shape with random weights, to measure time and memory at that size.

python benchmarks/random_pair.py 1.5b FOLDER [--tokenizer NAME]
"""

import argparse
from pathlib import Path

import torch
import transformers

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "toy": (64, 128, 3, 4, 2),
    "0.5b": (896, 4864, 24, 14, 2),
    "1.5b": (1536, 8960, 28, 12, 2),
    "7b": (3584, 18944, 28, 28, 4),
    "14b": (5120, 13824, 48, 40, 8),
}
"""All but the first are Qwen2.5's."""


def random_model(shape: str) -> transformers.PreTrainedModel:
    sizes = dict(zip(KEYS, SHAPES[shape], strict=True))
    config = transformers.Qwen2Config(**sizes, vocab_size=151_936, tie_word_embeddings=shape not in ("7b", "14b"))
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    given = parser.parse_args()
    model = random_model(given.shape)
    for name in ("base", "rl"):
        model.save_pretrained(given.folder / name)
        transformers.AutoTokenizer.from_pretrained(given.tokenizer).save_pretrained(given.folder / name)
        for weight in model.parameters():
            weight.data.mul_(1.02)
