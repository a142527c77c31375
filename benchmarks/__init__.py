"""Timings beside other tools. Run `python -m benchmarks --help` from the repository's root."""
