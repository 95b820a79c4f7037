"""Instance, group, batch and RMS norms: `forward`, `backward`, and the `moments` that both start from.

In a kernel that reads the volume, each program takes a block of channels and a split of the rows (`tiles`).
It writes its sums to a buffer of partials, which a small kernel reduces in a fixed order (`sets`).
"""
