"""Compare two checkpoints, read the verdicts, and draw one figure at the width of a column."""

import entrance_lens as el
from entrance_lens import figures

run = el.compare("organism:base", "organism:rl", out="runs/first", problems=24, samples=32, probes="attribution")
print(run.claims[["verdict", "estimate", "low", "high"]])
print(run.measures.xs("family_coverage", level="measure"))

ax = figures.plot(figures.figure_table(run, "attribution"), width=3.3)
ax.figure.savefig("runs/first/attribution-column.pdf")
