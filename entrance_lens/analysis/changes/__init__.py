"""From the tables of the probes that say what changed, to their estimates."""
