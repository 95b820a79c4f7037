"""Measures the host's time with no GPU: `python -m bench.host --help`. bench/host.md has the figures."""
