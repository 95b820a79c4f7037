"""Make the docs' GPU tables and chart from `bench/results`: `python -m bench.publish`."""
