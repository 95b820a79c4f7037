"""The key rows: the models and layers that voxkern's speed is judged by, in the order of measurement."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.autoencoders import AUTOENCODERS
from bench.models import MODELS
from bench.unet import PlainConvUNet


class ModelRow(NamedTuple):
    name: str
    make: Callable[[], nn.Module]
    shape: Sequence[int]  # of its input
    packages: Sequence[str] = ()  # the modules that `make` imports
    train: bool = True
    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = torch.float16
    compiled_part: str = ""  # the name of a submodule, to compile it instead of the whole model
    rounds: int = 7


class WanDecode(nn.Module):
    """Wan 2.1's `decode`. Its loop over the latent's frames stays in Python, and calls `vae.decoder`."""

    def __init__(self, is_small: bool = False) -> None:
        super().__init__()
        self.vae = AUTOENCODERS["Wan 2.1"].make(is_small)

    def forward(self, latent: Tensor) -> Any:
        return self.vae.decode(latent).sample


_PATCH, _MONAI = MODELS["PlainConvUNet"].shape, "monai.networks.nets"

HEADLINE = (
    ModelRow("nnunet-train", PlainConvUNet, _PATCH),
    ModelRow(
        "wan-decode",
        WanDecode,
        AUTOENCODERS["Wan 2.1"].latent,
        ["diffusers.models.autoencoders"],
        train=False,
        dtype=torch.bfloat16,
        autocast=None,
        compiled_part="vae.decoder",
        rounds=3,  # a step takes seconds
    ),
)
LAYERS = (
    *("nnunet-32", "nnunet-64-32", "odd-size", "nnunet-down", "nnunet-128", "wan-96", "wan-384"),
    *("coord-32", "coord-stem", "mex-1x1", "similarity-l2", "mex-3x3"),
)
OTHER_MODELS = (
    ModelRow("nnunet-infer", PlainConvUNet, (1, *_PATCH[1:]), train=False),
    ModelRow("resenc-train", *MODELS["ResidualEncoderUNet"], ["dynamic_network_architectures"]),
    ModelRow("segresnet-train", *MODELS["SegResNet"], [_MONAI]),
    ModelRow("mednext-train", *MODELS["MedNeXt"], [_MONAI]),
    ModelRow("swinunetr-train", *MODELS["SwinUNETR"], [_MONAI, "einops"]),
    ModelRow("monai-unet-train", *MODELS["UNet"], [_MONAI]),
    ModelRow("resnet18-train", *MODELS["ResNet-18"], [_MONAI]),
)
