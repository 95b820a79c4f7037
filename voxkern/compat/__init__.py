"""Other libraries' calling conventions, implemented with voxkern's ops."""

from voxkern.compat import theano

__all__ = ["theano"]
