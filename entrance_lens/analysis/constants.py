"""The protocol's constants, which settings and verdicts share."""

ALPHA = 0.5
"""The strength of the paper's blend."""
MARGIN = 0.02
"""How much pass@1 a repair may cost."""
EXAMPLES_SHOWN = 3
"""Of each checkpoint's samples of a problem, in the report."""
Z_95, Z_POWER_80 = 1.96, 0.84
TAKEN, GIVEN_UP = 0.05, 0.25
"""RL gave up an opening if the base gives it at least the first probability, and RL the second share of it or less."""
