"""Other libraries' calling conventions, on voxkern's ops."""

from voxkern.compat import theano

__all__ = ["theano"]
