"""Runs a function or a model as it is and fused, and compares all that its caller can see."""

import contextlib
import copy

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import voxkern
from tests.graph.harness import Rewritten, steps_of
from tests.harness import DEVICE
from voxkern.deferred import programs


class Body(torch.nn.Module):
    """A function of (model, *operands), with a convolution and a norm that it can call."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.conv = torch.nn.Conv3d(2, 2, 3, padding=1, device=DEVICE, dtype=torch.float64)
        self.norm = torch.nn.GroupNorm(1, 2, device=DEVICE, dtype=torch.float64)

    def forward(self, *operands):
        return self.function(self, *operands)


def volume(*shape, dtype=torch.float64):
    return torch.randn(shape or (2, 2, 3, 4, 5), dtype=dtype, device=DEVICE)


def fused(model):
    voxkern.patch(twin := copy.deepcopy(model), fuse=True)
    return twin


@contextlib.contextmanager
def watching():
    """Gives a `Rewritten` of the block's graphs. Each distinct graph counts once."""
    programs.program_for.cache_clear()
    with (graphs := Rewritten()).watching():
        yield graphs


def appearance(results):
    """Each tensor's class and layout, and the first of them that it shares memory with."""
    tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
    storages = [tensor.untyped_storage() for tensor in tensors]
    kinds = [(type(tensor), tensor.is_inference(), tensor.requires_grad) for tensor in tensors]
    layouts = [(tensor.numel() and steps_of(tensor), tensor.storage_offset()) for tensor in tensors]
    return list(zip(kinds, layouts, map(storages.index, storages), strict=True))


def assert_like_eager(model, *operands, context=torch.no_grad, **tolerances):
    """`model` may be a function for `Body`. Gives the graphs, of which there must be some."""
    model = model if isinstance(model, torch.nn.Module) else Body(model)
    found = []
    with watching() as graphs:
        for twin in copy.deepcopy(model), fused(model):
            torch.manual_seed(1)
            with context():
                own = tree_map_only(torch.Tensor, torch.clone, operands or (volume(),))
                found.append((twin(*own), own, list(twin.state_dict().values())))
    assert appearance(found[1]) == appearance(found[0])
    assert_close(found[1], found[0], **tolerances)
    assert graphs.graphs
    return graphs
