"""The races of benchmarks/engine.py."""
