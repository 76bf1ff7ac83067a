"""Recipes that produce checkpoints to study. Running one needs the `training` extra."""
