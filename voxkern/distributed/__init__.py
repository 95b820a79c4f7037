"""Support for one volume across several ranks, as a `DTensor` sharded on a spatial axis.

`shards` reads the placements, `strips` plans which rank needs which elements, `halos` moves them, and
`windows` runs a sliding window with all three. The rules for individual ops are in `ops/sharded.py`.
"""
