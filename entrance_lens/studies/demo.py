"""The demo: the built-in organism's base against its RL checkpoints."""

from pathlib import Path

from entrance_lens.studies.study import Study


def demo_study(quick: bool, out: Path | None) -> Study:
    if quick:
        return Study(
            base="organism:base",
            rl=("organism:rl",),
            problems=24,
            samples=32,
            probes=("likelihood", "attribution", "blends", "examples"),
            out=str(out or "runs/demo-quick"),
        )
    trajectory = ("organism:rl-50", "organism:rl-150", "organism:rl")
    return Study(base="organism:base", rl=trajectory, problems=64, out=str(out or "runs/demo"))
