"""CoordConv: channels that hold each position's coordinates.

`add` writes them out. `epilogue` and `gradient` fuse them into a convolution without ever making them, as
`zones` explains. An extent gives the first and last coordinate of each axis: it is a [1 or batch, rank, 2]
tensor, or None for -1 to 1.
"""
