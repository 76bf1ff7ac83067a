"""What every question reads from a run's samples, and how a claim is judged. Nothing here needs torch."""
