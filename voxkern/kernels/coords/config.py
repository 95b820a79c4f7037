"""The coordinate passes take the convolution's config types."""

REVISION = 2  # raise it when a change to these kernels, or the convolution's, makes stored timings misleading
