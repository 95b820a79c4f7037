"""Triton kernels for sliding-window layers, as drop-in torch ops.

The public API is the `__all__` of this module, `voxkern.nn`, `voxkern.compat.theano` and `voxkern.testing`.
"""

from voxkern import compat, nn, testing
from voxkern.geometry.shapes import conv_output_shape
from voxkern.graph.export import rewrite
from voxkern.nn._crop import crop_extent
from voxkern.nn._patch import patch, unpatch
from voxkern.ops.causal import causal_conv3d
from voxkern.ops.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from voxkern.ops.coords import add_coords, coord_conv1d, coord_conv2d, coord_conv3d
from voxkern.ops.interpolate import interpolate, interpolate_argmax
from voxkern.ops.mixture import similarity_mex
from voxkern.ops.norm import batch_norm, channel_rms_norm, group_norm, instance_norm
from voxkern.ops.pool import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from voxkern.ops.simnets import mex, mex_offsets_shape, similarity
from voxkern.runtime.dispatch import backend
from voxkern.tuning.lookup import autotune

__version__ = "0.2.0"
__all__ = [
    "add_coords",
    "autotune",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "backend",
    "batch_norm",
    "causal_conv3d",
    "channel_rms_norm",
    "compat",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_output_shape",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "coord_conv1d",
    "coord_conv2d",
    "coord_conv3d",
    "crop_extent",
    "group_norm",
    "instance_norm",
    "interpolate",
    "interpolate_argmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mex",
    "mex_offsets_shape",
    "nn",
    "patch",
    "rewrite",
    "similarity",
    "similarity_mex",
    "testing",
    "unpatch",
]
