"""Check, tune, benchmark and report on this GPU, within a time budget. Run it again to continue.

It needs no install and no network. Exit codes: 0 all done, 1 a step failed, 2 bad input, 3 no GPU,
4 out of time with steps left. bench/README.md has the details.
"""
