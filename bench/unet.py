"""nnU-Net's PlainConvUNet in plain torch, so that a machine without nnU-Net's packages can time it."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


def _stage(channels: int, filters: int, stride: int = 1) -> nn.Sequential:
    def block(channels: int, stride: int) -> list[nn.Module]:
        conv = nn.Conv3d(channels, filters, 3, stride, padding=1)
        return [conv, nn.InstanceNorm3d(filters, affine=True), nn.LeakyReLU(inplace=True)]

    return nn.Sequential(*block(channels, stride), *block(filters, 1))


class PlainConvUNet(nn.Module):
    """With deep supervision: it returns each level's logits, the finest first."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256, 320, 320), classes: int = 3) -> None:
        super().__init__()
        down, up = list(pairwise(widths)), list(pairwise(reversed(widths)))
        self.encoder = nn.ModuleList([_stage(1, widths[0]), *(_stage(*pair, stride=2) for pair in down)])
        self.decoder = nn.ModuleList(_stage(2 * fine, fine) for _, fine in up)
        self.upsample = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for coarse, fine in up)
        self.heads = nn.ModuleList(nn.Conv3d(fine, classes, 1) for _, fine in up)

    def forward(self, volume: Tensor) -> list[Tensor]:
        skips, logits = [], []
        for stage in self.encoder:
            volume = stage(volume)
            skips.append(volume)
        for upsample, stage, head, skip in zip(
            self.upsample, self.decoder, self.heads, skips[-2::-1], strict=True
        ):
            volume = stage(torch.cat([upsample(volume), skip], 1))
            logits.append(head(volume))
        return logits[::-1]
