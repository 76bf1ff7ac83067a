"""Estimates, intervals and findings, computed from tables alone. Nothing here loads torch."""
