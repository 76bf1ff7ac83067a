"""Studies: their settings, and the runner that turns them into a run folder."""
