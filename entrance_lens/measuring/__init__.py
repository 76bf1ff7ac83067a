"""What probes measure with: problems as trees, judged samples, metrics and interventions. It needs torch."""
