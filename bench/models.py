"""Whole models of other libraries, at the sizes that they are trained on, or cut down for tests."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn


def nnunet(
    widths: Sequence[int] = (32, 64, 128, 256, 320, 320), residual: bool = False, inplace: bool = True
) -> Any:
    from dynamic_network_architectures.architectures import unet  # type: ignore[import-untyped]

    stages = len(widths)
    common = 1, stages, widths, nn.Conv3d, 3, [1] + [2] * (stages - 1)
    blocks = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}, "conv_bias": True}
    blocks |= {"nonlin": nn.LeakyReLU, "nonlin_kwargs": {"inplace": inplace}, "deep_supervision": True}
    if residual:
        return unet.ResidualEncoderUNet(*common, [1, 3, 4, 6, 6, 6][:stages], 3, 1, **blocks)
    return unet.PlainConvUNet(*common, 2, 3, 2, **blocks)


def monai(name: str, *arguments: Any, **options: Any) -> Any:
    from monai.networks import nets

    return getattr(nets, name)(*arguments, **options)


def swin_unetr(width: int = 48, **options: Any) -> Any:
    model = monai("SwinUNETR", 1, 3, feature_size=width, **options)
    model._check_input_size = lambda size: None  # its NumPy would cut the graph in two
    return model


# Each takes no arguments, so `voxkern bench` can name it, as in bench.models:segresnet.
resenc = partial(nnunet, residual=True)
small_nnunet = partial(nnunet, (32, 64, 128, 256))
small_resenc = partial(small_nnunet, residual=True)
monai_unet = partial(monai, "UNet", 3, 1, 3, (16, 32, 64, 128, 256), (2,) * 4, num_res_units=2)
segresnet = partial(monai, "SegResNet", 3, 32, 1, 3)
mednext = partial(monai, "MedNeXtS", in_channels=1, out_channels=3)
resnet18 = partial(monai, "resnet18", conv1_t_size=3, conv1_t_stride=(1, 2, 2))


class Model(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of its input


_PATCH = 2, 1, 128, 128, 128
MODELS = {
    "PlainConvUNet": Model(nnunet, _PATCH),
    "ResidualEncoderUNet": Model(resenc, _PATCH),
    "UNet": Model(monai_unet, _PATCH),
    "SegResNet": Model(segresnet, _PATCH),
    "MedNeXt": Model(mednext, _PATCH),
    "SwinUNETR": Model(swin_unetr, (1, 1, 96, 96, 96)),
    "ResNet-18": Model(resnet18, (8, 3, 16, 112, 112)),
}
