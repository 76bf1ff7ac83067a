"""vLLM's side of the race `long_sampling`. It is run by the Python of an environment that has vLLM.

It reads the job as JSON from its first argument, and writes the seconds and the tokens to the file in its second.
"""

import json
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams


def main() -> None:
    job = json.loads(sys.argv[1])
    model = LLM(job["model"], dtype=job["dtype"], max_model_len=1024, enable_prefix_caching=True)
    prompts = [{"prompt_token_ids": job["prompt"]}] * len(job["lengths"])

    def draw(lengths: list[int]) -> list[list[int]]:
        settings = [SamplingParams(**job["sampling"], max_tokens=length, ignore_eos=True) for length in lengths]
        return [list(one.outputs[0].token_ids) for one in model.generate(prompts, settings, use_tqdm=False)]

    draw([4] * len(prompts))  # Whatever a first call compiles is not timed.
    start = time.perf_counter()
    drawn = draw(job["lengths"])
    Path(sys.argv[2]).write_text(json.dumps({"seconds": time.perf_counter() - start, "drawn": drawn}))


if __name__ == "__main__":
    main()
