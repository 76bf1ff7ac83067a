"""Time the engine beside its peers, on the same inputs and threads, and write build/bench.json.

python benchmarks/engine.py [--threads N] [--device cuda] [--pair BASE RL] [RACE ...]
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from races import decoding, long_texts, mapping, own_forward, patching, sampling, scoring, subjects
from races.track import Result, matrix_peak

RACES = {
    "patch_sweep": patching.sweep,
    "attribution": mapping.attribution,
    "scoring": scoring.solutions,
    "sampling": sampling.short,
    "patched_sampling": sampling.patched,
    "long_sampling": sampling.long,
    "long_scoring": long_texts.scoring,
    "backward": long_texts.backward,
    "own_forward": own_forward.sampling,
    "edited_sampling": decoding.edited,
    "high_limit": decoding.high_limit,
    "compiled_step": decoding.compiled,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", metavar="RACE", help=f"{', '.join(RACES)}; all by default")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--pair", nargs=2, default=(), metavar=("BASE", "RL"), help="by default, SmolLM2-135M's two")
    parser.add_argument("--tokens", type=int, default=32_000, help="of the trace in long_scoring")
    parser.add_argument("--vllm", metavar="PYTHON", help="of an environment with vLLM, for a peer in long_sampling")
    parser.add_argument("--out", type=Path, default=Path("build/bench.json"))
    given = parser.parse_args()
    if unknown := set(given.races) - RACES.keys():
        parser.error(f"no race is called {unknown.pop()}")
    subjects.CHOSEN.update(
        zip((subjects.BASE, subjects.RL), given.pair, strict=False),
        device=given.device,
        dtype=given.dtype,
        tokens=given.tokens,
        vllm=given.vllm,
    )
    torch.set_num_threads(given.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    peak, results = matrix_peak(given.device), {}
    print(f"{given.device}, {given.threads} threads; the peak of matrix multiplication is {peak / 1e9:.0f} GFLOP/s")
    for race in given.races or RACES:
        for name, result in RACES[race]().items():
            results[name] = result
            show(name, result, peak)
    details = {name: result.details(peak) for name, result in results.items()}
    summary = {name: result.ratio for name, result in results.items()}
    given.out.parent.mkdir(parents=True, exist_ok=True)
    given.out.write_text(
        json.dumps(summary | {"threads": given.threads, **subjects.CHOSEN, "details": details}, indent=2) + "\n"
    )


def show(name: str, result: Result, peak: float) -> None:
    found = result.details(peak)
    print(f"\n{name}: {result.ratio:.2f}x [{found['low']:.2f}, {found['high']:.2f}] against {result.peer.name}")
    if found["ceiling"]:
        print(f"  {found['ceiling']:.1f}x by the count of products; {found['share_of_peak']:.0%} of the peak")
    for run in (result.ours, *result.peers):
        spread = f"[{min(run.times):.2f}, {max(run.times):.2f}] of {len(run.times)}"
        print(f"  {run.name:<34}{run.seconds:8.2f} s {spread:<24}{run.peak_bytes / 1e6:6.0f} MB")
    print(f"  {result.check}", flush=True)


if __name__ == "__main__":
    main()
