"""The coordinate passes take the convolution's config types."""

REVISION = 2  # Raise it when a change to these or the convolution's kernels makes stored timings misleading.
