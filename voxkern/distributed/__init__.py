"""One volume across several ranks, as a `DTensor` that is sharded on a spatial axis. It knows no op.

`shards` reads the placements, `strips` plans who needs which entries, `halos` moves them, and `windows` runs
a sliding window with all three. The ops' own rules are in `ops/sharded.py`.
"""
