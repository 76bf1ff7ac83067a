"""Options that several commands share. One that is not given is None, and the study's default then applies."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_FORMATS_OWN = "[default: the format's]"

Base = Annotated[str, Argument(help="The reference: a hub id, a folder or organism:base.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The folder for the results.")]
DryRun = Annotated[bool, Option("--dry-run", help="Check the inputs and print the plan; load no weights.")]
Samples = Annotated[int | None, Option(help="Completions a problem. [default: 64]")]
Format = Annotated[str | None, Option(metavar="NAME|FILE", help="steps, direct, think, think-plain or a TOML file.")]
Temperature = Annotated[float | None, Option(help=_FORMATS_OWN)]
TopP = Annotated[float | None, Option(help=_FORMATS_OWN)]
MaxNewTokens = Annotated[int | None, Option(help=_FORMATS_OWN)]
Unit = Annotated[str | None, Option(help="What coverage counts: family, canonical or distinct.")]
Margin = Annotated[float | None, Option(help="How much pass@1 a repair may cost. [default: 0.02]")]
Seed = Annotated[int | None, Option(help="For problems and samples. [default: 0]")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda, cuda:1, ... [default: auto]")]
Dtype = Annotated[str | None, Option(help="auto, float32, bfloat16 or float16. [default: auto]")]
