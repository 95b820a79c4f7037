"""diffusers' video autoencoders with random weights: at their published sizes, and cut down for tests."""

from typing import Any, NamedTuple

import torch


class Autoencoder(NamedTuple):
    kind: str  # its class's name, after "AutoencoderKL"
    latent: tuple[int, ...]  # the shape that is decoded at full size
    clip: tuple[int, ...]  # the frames, height and width that the small one is given
    small: dict[str, Any]
    full: dict[str, Any]

    def make(self, is_small: bool = False) -> Any:
        import diffusers

        settings = self.full | (self.small if is_small else {})
        return getattr(diffusers, f"AutoencoderKL{self.kind}")(**settings).eval()

    def hollow(self) -> Any:
        """Return the full model in bfloat16, with uninitialised weights whose memory is never touched."""
        with torch.device("meta"):
            model = self.make().bfloat16()
        return model.to_empty(device="cpu")


_WAN = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1}
_WAN |= {"temperal_downsample": [False, True]}
_WAN_22 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
_WAN_22 |= {"in_channels": 12, "out_channels": 12}
_GROUPED = {"latent_channels": 4, "block_out_channels": (4,) * 4, "layers_per_block": 1, "norm_num_groups": 2}
_LTX = {"latent_channels": 4, "block_out_channels": (8, 8, 16, 16), "decoder_block_out_channels": (8,) * 4}
_LTX |= {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5, "patch_size": 2}
_MOCHI = {"encoder_block_out_channels": (32,) * 4, "decoder_block_out_channels": (32,) * 4}
_COSMOS = {"encoder_block_out_channels": (4, 4, 8, 8), "decode_block_out_channels": (4, 8, 8, 8)}
_HUNYUAN_15 = {"latent_channels": 4, "block_out_channels": (8, 8, 16, 16, 16), "layers_per_block": 1}

AUTOENCODERS = {
    "Wan 2.1": Autoencoder("Wan", (1, 16, 21, 60, 104), (9, 8, 12), _WAN, {}),
    "Wan 2.2": Autoencoder("Wan", (1, 48, 21, 30, 52), (9, 16, 24), _WAN | {"decoder_base_dim": 4}, _WAN_22),
    "Qwen-Image": Autoencoder("QwenImage", (1, 16, 1, 128, 128), (9, 8, 12), _WAN, {}),
    "HunyuanVideo": Autoencoder("HunyuanVideo", (1, 16, 5, 32, 32), (9, 16, 24), _GROUPED, {}),
    "CogVideoX": Autoencoder("CogVideoX", (1, 16, 13, 60, 90), (17, 16, 24), _GROUPED, {}),
    "LTX": Autoencoder("LTXVideo", (1, 128, 16, 16, 22), (9, 32, 48), _LTX, {}),
    "Mochi": Autoencoder(
        "Mochi", (1, 12, 7, 60, 106), (7, 16, 16), _MOCHI | {"layers_per_block": (1,) * 5}, {}
    ),
    "Cosmos": Autoencoder("Cosmos", (1, 16, 8, 60, 104), (9, 16, 24), _COSMOS | {"num_layers": 1}, {}),
    "HunyuanVideo 1.5": Autoencoder("HunyuanVideo15", (1, 32, 5, 30, 53), (5, 32, 48), _HUNYUAN_15, {}),
    "MagVit": Autoencoder("Magvit", (1, 16, 13, 48, 84), (9, 16, 24), _GROUPED, {}),
}
