"""The base of modules that take `layout` and `spatial`, which also stores the names in checkpoints."""

from typing import Any

import torch
from torch import Tensor

from voxkern._errors import ArgumentError
from voxkern.geometry.axes import NamedAxes, Names


class WithNamedAxes(torch.nn.Module):
    """Saves `spatial` under the key "spatial", as a uint8 tensor of its UTF-8 bytes. Words end in NUL.

    It is not a buffer, since `to_empty` would fill a buffer with garbage.
    """

    # These are class attributes, so that a module without names has exactly the attributes of torch's.
    layout: Names | None = None
    spatial: Names | None = None

    def _name_axes(self, axes: NamedAxes) -> None:
        if axes.spatial is not None:
            self.layout, self.spatial = axes

    def _with_names(self, description: str) -> str:
        names = [f"{name}={getattr(self, name)!r}" for name in ("layout", "spatial") if getattr(self, name)]
        return ", ".join(filter(None, [description, *names]))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.spatial is not None:
            text = self.spatial if isinstance(self.spatial, str) else "\0".join([*self.spatial, ""])
            codes = list(text.encode())
            destination[f"{prefix}spatial"] = torch.tensor(codes, dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any
    ) -> None:
        if self.spatial is not None and f"{prefix}spatial" in state_dict:
            # The codes are rounded, since a script may have cast or averaged every tensor of the checkpoint.
            codes = state_dict.pop(f"{prefix}spatial").flatten().tolist()
            text = bytes(round(code) % 256 for code in codes).decode(errors="replace")
            stored = tuple(text.split("\0")[:-1]) if text.endswith("\0") else text
            if sorted(stored) != sorted(self.spatial):
                raise ArgumentError(
                    f"{prefix}spatial is {stored!r} in the checkpoint and {self.spatial!r} here, and only "
                    "the order of the names may differ: build the module with the checkpoint's names"
                )
            if stored != self.spatial:
                self._reorder(state_dict, prefix, stored)
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def _reorder(self, state_dict: dict[str, Any], prefix: str, stored: Names) -> None:
        """Permute a checkpoint that was saved with spatial=`stored`, so that it gives the same outputs."""
        key, order = f"{prefix}weight", [stored.index(name) for name in self.spatial or ""]
        if any(other.startswith((f"{key}_", f"{prefix}parametrizations.weight.")) for other in state_dict):
            raise ArgumentError(
                f"{key} is parametrised, so it cannot be transposed from spatial={stored!r} to "
                f"{self.spatial!r}: build the module with spatial={stored!r}"
            )
        if key in state_dict and state_dict[key].dim() == 2 + len(order):
            state_dict[key] = self._reordered_weight(state_dict[key], order)

    def _reordered_weight(self, weight: Tensor, order: list[int]) -> Tensor:
        return weight.permute(0, 1, *(2 + axis for axis in order)).contiguous()
