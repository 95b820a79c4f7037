"""Instance, group, batch and RMS norms: `forward`, `backward`, and the `moments` that both start from.

Every kernel that touches the volume sees it as (sample, channel, position), and gives a program one block of
channels and a span of positions of one sample: `tiles`. What programs add up goes to partials, which a small
kernel merges in a fixed order: `sets`.
"""
