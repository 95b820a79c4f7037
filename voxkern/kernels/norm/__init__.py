"""Instance, group, batch and RMS norms: `forward`, `backward`, and the `moments` that both start from.

A kernel that touches the volume gives each program a block of channels and a span of tiles: `tiles`. What the
programs add up goes to partials, which a small kernel merges in a fixed order: `sets`.
"""
