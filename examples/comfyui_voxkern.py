"""A ComfyUI node that runs a VAE under `voxkern.patch(fuse=True)`. Copy this file to ComfyUI/custom_nodes."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

import voxkern

_METHODS = "encode", "encode_tiled", "decode", "decode_tiled"


def _patched_while_running(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(vae: Any, /, *args: Any, **kwargs: Any) -> Any:
        voxkern.patch(vae.first_stage_model, fuse=True)  # Traced graphs are kept between calls.
        try:
            return method(vae, *args, **kwargs)
        finally:
            voxkern.unpatch(vae.first_stage_model)

    return run


class FuseVAE:
    CATEGORY = "voxkern"
    DESCRIPTION = "Encodes and decodes with voxkern's fused kernels. The weights are shared, not copied."
    FUNCTION = "fuse"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}}

    def fuse(self, vae: Any) -> tuple[Any]:
        """Return a VAE that shares the given one's model, and patches it only for its own calls.

        ComfyUI caches the loader's VAE and gives it to other nodes too, so a lasting patch would stay on
        after this node was bypassed. A copy of the model would double the weights that ComfyUI must place.
        """
        if not isinstance(getattr(vae, "first_stage_model", None), torch.nn.Module):
            raise ValueError("voxkern: this VAE has no model. Load one with the Load VAE node.")
        stock = type(vae)
        methods = {
            name: _patched_while_running(getattr(stock, name)) for name in _METHODS if hasattr(stock, name)
        }
        fused = copy.copy(vae)
        fused.__class__ = type(stock.__name__, (stock,), methods)
        return (fused,)


NODE_CLASS_MAPPINGS = {"VoxkernFuseVAE": FuseVAE}
NODE_DISPLAY_NAME_MAPPINGS = {"VoxkernFuseVAE": "Fuse VAE (voxkern)"}
