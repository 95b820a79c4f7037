"""Modules. Each one that has a namesake in `torch.nn` is a drop-in replacement for it."""

from voxkern.nn._causal import CausalConv3d
from voxkern.nn._conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from voxkern.nn._coords import AddCoords, CoordConv1d, CoordConv2d, CoordConv3d
from voxkern.nn._pool import AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d
from voxkern.nn._simnets import Mex, Similarity

__all__ = [
    "AddCoords",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "CausalConv3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CoordConv1d",
    "CoordConv2d",
    "CoordConv3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Mex",
    "Similarity",
]
