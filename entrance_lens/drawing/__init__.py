"""Figures as tables, and the one function that draws them."""
