"""Options that several commands share. One that is not given is None, and the study's default then applies."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_FORMATS_OWN = "[default: the format's]"

Base = Annotated[str, Argument(help="The reference: a hub id, a folder or organism:base.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The folder for the results.")]
DryRun = Annotated[bool, Option("--dry-run", help="Check the inputs and forecast tokens, time and memory.")]
WritePrompts = Annotated[
    Path | None, Option(metavar="DIR", help="Only write the prompts, as an OpenAI batch file for each checkpoint.")
]
SamplesFrom = Annotated[
    str | None, Option(metavar="base=FILE,rl=FILE", help="Take these checkpoints' samples from files.")
]
NoFigures = Annotated[bool, Option("--no-figures", help="Write the report without figures, which is quicker.")]
Samples = Annotated[int | None, Option(help="Completions a problem. [default: 64, or the format's]")]
Format = Annotated[str | None, Option(metavar="NAME|FILE", help="think, math, another built-in one, or a file.")]
Task = Annotated[str | None, Option(help="countdown, sums, math, text, paths, reasoning-gym:NAME or FILE.py:NAME.")]
Entrance = Annotated[str | None, Option(metavar="PATTERN", help="A regular expression that finds the entrance.")]
Limit = Annotated[int | None, Option(metavar="N", help="Study only the first N problems of a file.")]
Exclude = Annotated[str | None, Option(metavar="FILE", help="Problems to leave out, such as the training set.")]
Columns = Annotated[str | None, Option(metavar="FIELD=NAME,...", help="The file's own column names.")]
MinSolutions = Annotated[
    int | None,
    Option(metavar="N", help="Only problems with N or more distinct solutions. [default: 1, or the format's]"),
]
Groups = Annotated[str | None, Option(metavar="A-B,C-D", help="Groups of blocks, thirds, or blocks for each one.")]
Traces = Annotated[int | None, Option(help="Samples a problem to teacher-force in free reasoning. [default: 16]")]
Temperature = Annotated[float | None, Option(help=_FORMATS_OWN)]
TopP = Annotated[float | None, Option(help=_FORMATS_OWN)]
TopK = Annotated[int | None, Option(help="Draw only from the K likeliest tokens. [default: all]")]
Answer = Annotated[
    str | None, Option(metavar="last|first", help="Which of several answers counts. [default: the last before a stop]")
]
MaxNewTokens = Annotated[int | None, Option(help="A budget. [default: the format's, or as many as bring answers]")]
Unit = Annotated[str | None, Option(help="Count distinct solutions, family (ways to begin) or canonical (spellings).")]
Margin = Annotated[float | None, Option(help="How much pass@1 a repair may cost. [default: 0.02]")]
Seed = Annotated[int | None, Option(help="For problems and samples. [default: 0]")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda, cuda:1, ... [default: auto]")]
DeviceMap = Annotated[str | None, Option(metavar="auto|A,B", help="Spread the blocks over all GPUs, or these.")]
Memory = Annotated[float | None, Option(metavar="GB", help="Working memory. [default: 1, or a quarter of a GPU]")]
Workers = Annotated[int | None, Option(metavar="N", help="Spread the work over N Ray actors.")]
RayAddress = Annotated[str | None, Option(metavar="ADDRESS", help="A running Ray cluster, or auto.")]
Threads = Annotated[int | None, Option(metavar="N", help="CPU threads. [default: all, or 1 a worker]")]
Dtype = Annotated[str | None, Option(help="auto, float32, bfloat16 or float16. [default: auto]")]
