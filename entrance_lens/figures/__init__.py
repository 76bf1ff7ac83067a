"""Tables to figures, and figures to one HTML report. Nothing here loads torch."""
