"""A small layer of every op. The suites in this folder hold each to what every op must do."""

import pytest
import torch

import voxkern
from tests.harness import DEVICE
from voxkern import nn
from voxkern.compat import theano


class Streamed(nn.CausalConv3d):
    def forward(self, clip):
        first, cache = super().forward(clip[:, :, :2], return_cache=True)
        return torch.cat([first, super().forward(clip[:, :, 2:], cache)], 2)


class Fused(nn.Conv2d):
    def forward(self, input):
        parts, residual = (input[:, :1].flip(2), input), input.repeat(1, 2, 2, 1)
        options = {"activation": "silu", "residual": residual, "upsample": (2, 1)}
        return voxkern.conv2d(parts, self.weight, self.bias, padding="same", **options)


class FromTheano(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = torch.nn.Parameter(torch.randn(4, 2, 2, 2, 2))

    def forward(self, input):
        return theano.conv3d(input.transpose(1, 2), self.filters, border_mode="half")


class Cropped(nn.CoordConv2d):
    def forward(self, input):
        ends = torch.arange(4 * input.shape[0], device=input.device).cos()
        return super().forward(input, ends.view(-1, 2, 2))  # an extent for each sample


class Normed(torch.nn.Module):
    def __init__(self, function, activation, *arguments, **options):
        super().__init__()
        self.function, self.activation, self.arguments, self.options = (
            function,
            activation,
            arguments,
            options,
        )
        self.weight, self.bias = (torch.nn.Parameter(torch.randn(2)) for _ in range(2))

    def forward(self, input):
        own = {"weight": self.weight, "bias": self.bias, "activation": self.activation}
        return self.function(input, *self.arguments, **own, **self.options, residual=input.flip(1))


class Evaluated(Normed):
    def forward(self, input):
        running = torch.arange(1, 5, dtype=input.dtype, device=input.device).view(2, 2)
        return self.function(input, *running, self.weight, self.bias, activation=self.activation)


class Resized(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, input):
        return voxkern.interpolate(input, **self.options)


class Labelled(torch.nn.Module):
    """The labels scale a function of the input, since the suites need a derivative."""

    def forward(self, input):
        labels = voxkern.interpolate_argmax(input, (7, 9), mode="bilinear", dtype=torch.uint8)
        return (input[:, :, :1, :1] * labels.unsqueeze(1)).contiguous()


_BLOCKS = {"blocks": (2, 2, 2), "strides": (2, 1, 1), "use_unshared_regions": False}


# name: (its input's rank, a maker). The first of each family also runs through the kernels.
class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.templates = torch.nn.Parameter(torch.randn(5, 2, 2, 1, 2))
        self.weights = torch.nn.Parameter(torch.rand(5, 2, 2, 1, 2) + 0.5)
        self.offsets = torch.nn.Parameter(torch.randn(1, 4, 5, 1, 1, 1))

    def forward(self, input):
        options = {"similarity": {"normalization_term": True}, "mex": {"use_unshared_regions": False}}
        return voxkern.similarity_mex(input, self.templates, self.weights, self.offsets, **options)


FAMILIES = [
    {
        "conv3d": (3, lambda: nn.Conv3d(2, 4, (2, 1, 2), padding=((1, 0), 0, (0, 1)))),
        "conv1d": (1, lambda: nn.Conv1d(2, 4, 3, 2, "same", bias=False)),
        "conv2d": (2, lambda: nn.Conv2d(2, 4, 2, padding=1, groups=2, padding_mode="reflect")),
        "theano.conv3d": (3, FromTheano),
    },
    {
        "conv_transpose2d": (2, lambda: nn.ConvTranspose2d(2, 4, (1, 3), (1, 2), groups=2)),
        "conv_transpose1d": (1, lambda: nn.ConvTranspose1d(2, 4, 3, 2, 1, 1)),
        "conv_transpose3d": (3, lambda: nn.ConvTranspose3d(2, 4, 3, 2)),
    },
    {"fused_conv2d": (2, lambda: Fused(3, 4, (2, 1)))},
    {"causal_conv3d": (3, lambda: Streamed(2, 4, (2, 1, 1)))},
    {
        "max_pool3d": (3, lambda: nn.MaxPool3d((1, 2, 2), 1)),
        "max_pool1d": (1, lambda: nn.MaxPool1d(3, 2, "same")),
        "max_pool2d": (2, lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
    },
    {
        "avg_pool2d": (2, lambda: nn.AvgPool2d((1, 3), (1, 2), "same", count_include_pad=False)),
        "avg_pool1d": (1, lambda: nn.AvgPool1d(2, 1, 1)),
        "avg_pool3d": (3, lambda: nn.AvgPool3d(2, 1, 1)),
    },
    {
        "coord_conv2d": (2, lambda: Cropped(2, 4, (1, 3), 2, "same", radius=True)),
        "coord_conv1d": (1, lambda: nn.CoordConv1d(2, 4, 2)),
        "coord_conv3d": (3, lambda: nn.CoordConv3d(2, 4, 2)),
    },
    {
        "group_norm": (3, lambda: Normed(voxkern.group_norm, torch.nn.PReLU(), 1)),
        "instance_norm": (2, lambda: Normed(voxkern.instance_norm, "gelu")),
        "batch_norm": (1, lambda: Normed(voxkern.batch_norm, None, None, None, training=True)),
        "batch_norm-eval": (2, lambda: Evaluated(voxkern.batch_norm, "leaky_relu")),
        "channel_rms_norm": (3, lambda: Normed(voxkern.channel_rms_norm, "silu", eps=0.1)),
    },
    {
        "interpolate": (2, lambda: Resized(scale_factor=(1.5, 2), mode="bilinear")),
        "interpolate-nearest": (3, lambda: Resized(size=(3, 8, 7))),
    },
    {"interpolate_argmax": (2, Labelled)},
    {"add_coords": (2, lambda: nn.AddCoords(radius=True))},
    {
        "mex": (2, lambda: nn.Mex(4, **_BLOCKS, normalize_offsets=True, learn_epsilon=True)),
        "mex-volume": (3, lambda: nn.Mex(4, blocks=(2, 1, 2), unshared_offset_region=2)),
        "mex-max": (2, lambda: nn.Mex(3, **_BLOCKS, epsilon=float("inf"))),
        "mex-regions": (2, lambda: nn.Mex(1, blocks=(1, 2), unshared_offset_region=2, epsilon=-2.0)),
    },
    {
        "similarity": (2, lambda: nn.Similarity(4, blocks=2, strides=2, padding=1, normalization_term=True)),
        "similarity-l1": (2, lambda: nn.Similarity(3, similarity_function="L1", blocks=2, strides=1)),
    },
    {"similarity_mex": (3, Mixture)},
]
LAYERS = {name: layer for family in FAMILIES for name, layer in family.items()}
FIRST = [next(iter(family)) for family in FAMILIES]
every_op = pytest.mark.parametrize("name", LAYERS)
every_family = pytest.mark.parametrize("name", FIRST)


def in_stages(names, quick):
    """For slow tests: `make test` takes the `quick` ones, and the sweep the rest."""
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name not in quick)) for name in names]
    )


def sample(name, dtype=torch.float64, batch=3, size=5, device=DEVICE):
    return torch.randn(batch, 2, *(size, 4, 6)[: LAYERS[name][0]], dtype=dtype, device=device)


def layer_and_input(name, dtype=torch.float64, device=DEVICE):
    layer, input = LAYERS[name][1]().to(device, dtype), sample(name, dtype, device=device)
    layer(input)  # the SimNets modules take their shapes from it
    return layer, input


def results_of(run, layer, input):
    """The output, and the gradients of the input and of the parameters."""
    output = run(input := input.detach().requires_grad_())
    return output, *torch.autograd.grad(output.sin().sum(), [input, *layer.parameters()])
