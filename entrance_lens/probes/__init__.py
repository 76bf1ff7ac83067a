"""One measurement a file: checkpoints and problems go in, and tidy tables come out."""
