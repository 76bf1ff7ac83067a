"""A family outside the architecture table, a small random Qwen3.5, against its own `generate`."""

import torch
import transformers

import entrance_lens as el
from entrance_lens.hooks import Tree, as_prompt, sample, score
from races import subjects
from races.sampling import GENERATE, SAMPLES, SAMPLING
from races.track import Result, agree, race

SHAPE = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "num_attention_heads": 8}
HEADS = {"num_key_value_heads": 2, "head_dim": 64, "linear_num_key_heads": 4, "linear_num_value_heads": 4}


@torch.no_grad()
def sampling() -> dict[str, Result]:
    """The prompt is three tokens, so that sharing it gains next to nothing."""
    tokenizer = subjects.ours(subjects.RL).codec.tokenizer
    config = transformers.AutoConfig.for_model("qwen3_5_text", vocab_size=len(tokenizer), **SHAPE, **HEADS)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=subjects.CHOSEN["dtype"]).to(subjects.device())
    checkpoint = el.load_checkpoint(model.eval(), tokenizer=tokenizer, dtype=subjects.CHOSEN["dtype"])
    checkpoint.codec.end_ids = ()
    prompt = as_prompt("Let us see", checkpoint)
    ids = torch.tensor([prompt.ids], device=subjects.device())
    ours = race("entrance-lens", lambda seed: sample(checkpoint, [prompt], SAMPLES, SAMPLING, seed=seed)[0], 2)
    peer = race("generate", lambda _: model.generate(ids, num_return_sequences=SAMPLES, **GENERATE), 2)
    written = peer.outputs[0][:4, ids.shape[1] :]
    plain = model(peer.outputs[0][:4, :-1]).logits[:, ids.shape[1] - 1 :].float().log_softmax(-1)
    (scored,) = score(checkpoint, [Tree(prompt, written.tolist())], el.hooks.Sampling())
    return {
        "own_forward": Result(ours, [peer], agree(scored.token_logprobs, plain.gather(2, written[..., None])[..., 0]))
    }
