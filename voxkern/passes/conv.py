"""The passes of a convolution: plain, transposed or causal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.geometry.arguments import PADDING_MODES
from voxkern.geometry.conv import MOST_PARTS, ConvGeometry
from voxkern.kernels.conv import (
    candidates,
    cell_configs,
    config,
    depthwise_configs,
    division,
    forms,
    heuristic,
)
from voxkern.portable import conv as torch_path
from voxkern.portable.formats import new_tensor
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Operands, Plan
from voxkern.tuning.exactness import Widen, fill_exact, rounding_allowance, widened
from voxkern.tuning.fields import ABSENT, DTYPES, FLAG, LAYOUTS, SIZES
from voxkern.tuning.interface import Pass, Work
from voxkern.tuning.records import Key, KeyShape, dtype_name, layout_name, register

_OTHER_MODES = ("time_padding_mode", "height_padding_mode")
_FUSIONS = ("bias", "history", "parts", "residual", "activation", "keeps_sums", "gives_moments", "normed")


def _check_key(key: Key) -> None:
    layer = dict(key.layer)
    groups, channels = layer["groups"], (layer["in_channels"], layer["out_channels"])
    if any(count % groups for count in channels):
        raise ValueError("groups must divide in_channels and out_channels")
    geometry = ConvGeometry(1, groups, channels[0] // groups, channels[1] // groups, (), "zeros")
    if layer["precision"] == "tf32" and not takes_tf32(geometry, layer["dtype"] == "float32"):
        raise ValueError('precision must be "ieee" unless the layer is float32 and not depthwise')
    for field in _OTHER_MODES:
        if layer.get(field) == layer["padding_mode"]:
            raise ValueError(f"{field} must be left out if it is the padding_mode")
    family, name = key.pass_name.split(".")
    if family != "coord_conv" and family != (right := _family(name, geometry)):
        raise ValueError(f"this layer's pass is {right}.{name}")


def _without_fusions(layer: dict[str, Any]) -> dict[str, Any]:
    """What decides the main loop. A "mixed" layer repacks its input, and then runs as a channels-last one."""
    plain = {name: value for name, value in layer.items() if name not in _FUSIONS}
    return plain | {"layout": layer["layout"].replace("mixed", "channels_last")}


PLAIN_KEYS = KeyShape(
    {
        **dict.fromkeys(["in_channels", "out_channels", "groups"], int),
        **dict.fromkeys(["kernel", "stride", "dilation"], SIZES),
        "padding_mode": PADDING_MODES,
        "dtype": DTYPES,
        "layout": LAYOUTS,
        "precision": ("ieee", "tf32"),
        **dict.fromkeys(_OTHER_MODES, (*PADDING_MODES, ABSENT)),
    },
    check_together=_check_key,
    plain=_without_fusions,
)
_ACTIVATIONS = ("relu", "leaky_relu", "silu", "gelu", "gelu_tanh")
_KEYS = PLAIN_KEYS.with_fields(
    transposed=(True, ABSENT),
    upsampled=(True, ABSENT),
    normed=("none", *_ACTIVATIONS, ABSENT),
)
_FORWARD_KEYS = _KEYS.with_fields(
    bias=FLAG,
    history=(True, ABSENT),
    parts=(*range(2, MOST_PARTS + 1), ABSENT),
    residual=(True, ABSENT),
    activation=(*_ACTIVATIONS, ABSENT),
    keeps_sums=(True, ABSENT),
    gives_moments=(True, ABSENT),
)

register("conv3d", config.REVISION, _FORWARD_KEYS, forward=config.ConvConfig)
register(
    "conv3d",
    config.REVISION,
    _KEYS,
    input_gradient=config.ConvConfig,
    weight_gradient=config.WeightGradientConfig,
    bias_gradient=config.BiasGradientConfig,
)
register("depthwise", config.REVISION, _FORWARD_KEYS, forward=config.DepthwiseConfig)
register(
    "depthwise",
    config.REVISION,
    _KEYS,
    input_gradient=config.DepthwiseConfig,
    weight_gradient=config.DepthwiseGradientConfig,
)

GRADIENTS = ("input_gradient", "weight_gradient", "bias_gradient")
_TRANSPOSED = {"forward": "input_gradient", "input_gradient": "forward"}


def takes_tf32(geometry: ConvGeometry, is_allowed: bool) -> bool:
    return is_allowed and not forms.is_depthwise(geometry)


def _family(name: str, geometry: ConvGeometry) -> str:
    return "depthwise" if name != "bias_gradient" and forms.is_depthwise(geometry) else "conv3d"


@dataclass(frozen=True)
class ConvPass(Pass):
    """The forward pass takes (input, weight, bias, history), and a gradient (input, weight, output gradient).

    The geometry counts the frames of the history, which come before the input's.
    """

    name: str  # "forward", or one of GRADIENTS
    geometry: ConvGeometry
    dtype: torch.dtype
    tf32: bool
    input_channels_last: bool
    channels_last: bool  # of the other tensors
    bias: bool = False  # of the forward pass, where torch spends a kernel on it
    history: int = 0  # frames

    @property
    def key(self) -> Key:
        geometry = self.geometry
        size, kernel, stride, dilation, _, _ = zip(*geometry.axes, strict=True)
        layer = {
            "in_channels": geometry.groups * geometry.in_channels,
            "out_channels": geometry.groups * geometry.out_channels,
            "groups": geometry.groups,
            "kernel": kernel,
            "stride": stride,
            "dilation": dilation,
            "padding_mode": geometry.padding_mode,
            "dtype": dtype_name(self.dtype),
            "layout": layout_name(self.input_channels_last, self.channels_last),
            "precision": "tf32" if self.tf32 else "ieee",
        }
        if self.name == "forward":
            layer["bias"] = self.bias
        layer |= {name: value for name, value in self._rare_fields().items() if value}
        return Key.of(f"{_family(self.name, geometry)}.{self.name}", layer, geometry.batch, size)

    def _rare_fields(self) -> dict[str, Any]:
        """A key leaves them out where they do not apply, so that keys from older files still match."""
        geometry = self.geometry
        return {
            "transposed": geometry.transposed,
            "time_padding_mode": geometry.time_padding_mode,
            "height_padding_mode": geometry.height_padding_mode,
            "history": self.history > 0,
            "upsampled": geometry.upsample is not None,
        }

    def default_config(self, gpu: Gpu) -> Any:
        if self.name == "bias_gradient":
            return heuristic.bias_gradient_config(gpu)
        if self._is_depthwise and self.name == "weight_gradient":
            return depthwise_configs.weight_gradient_config(self.geometry, self.dtype, gpu)
        if self._is_depthwise:
            return depthwise_configs.forward_config(self._product(), self.dtype, gpu)
        plain = self.plain_config(gpu)
        if self._launcher == "weight_gradient":
            return cell_configs.with_shifts(plain, self._product(), self.dtype, self.tf32, gpu)
        if self._launcher == "input_gradient" and forms.phases_fit_a_cell(self._layer()):
            return cell_configs.with_phases(plain, self._layer(), self.dtype, gpu, self.channels_last)
        channels_last = self.channels_last and self._layer() == self.geometry  # folded sums are contiguous
        return cell_configs.with_lines(plain, self._product(), self.dtype, self.tf32, gpu, channels_last)

    def plain_config(self, gpu: Gpu) -> Any:
        """The heuristic's config without a cell."""
        choose = {
            "forward": heuristic.forward_config,
            "input_gradient": heuristic.input_gradient_config,
            "weight_gradient": heuristic.weight_gradient_config,
        }[self._launcher]
        return choose(self._layer(), self.dtype, self.tf32, gpu)

    def fitted_to_size(self, config: Any, gpu: Gpu) -> Any:
        if self.name == "bias_gradient":
            return config
        product, default = self._product(), self.default_config(gpu)
        if config.diagonal and not default.diagonal and product.axes[0].output_size == 1:
            return None  # a walk would multiply each frame by taps that feed no output
        if self._is_depthwise:
            return depthwise_configs.divided(config, product, gpu)
        config = division.divided(config, product, self.dtype, gpu)
        if self._launcher == "weight_gradient":
            return config
        # Tiles that leave SMs idle give way to the heuristic's, which may be smaller or split K.
        enough = min(division.FULL_WAVE * gpu.sm_count, division.count_programs(default, product))
        return config if division.count_programs(config, product) >= enough else None

    def fitted_to_fusion(self, config: Any, gpu: Gpu) -> Any:
        if self._is_depthwise or self.name == "bias_gradient":
            return config
        has_room = cell_configs.has_room_to_fuse(config, self._product())
        return config if has_room else self.default_config(gpu)

    def candidates(self, gpu: Gpu) -> Sequence[Config]:
        default = self.default_config(gpu)
        if self.name == "bias_gradient":
            return candidates.bias_gradient_candidates(default)
        if self._is_depthwise:
            return depthwise_configs.candidates(default, self._product())
        return candidates.matrix_candidates(
            default, self.plain_config(gpu), self._product(), self.dtype, self.tf32, gpu
        )

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        geometry = self.geometry
        shape = {
            "forward": geometry.output_shape,
            "input_gradient": geometry.input_shape,
            "weight_gradient": geometry.weight_shape,
            "bias_gradient": (geometry.filters,),
        }[self.name]
        return [new_tensor(shape, self.dtype, device, self.channels_last)]

    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        from voxkern.kernels.conv.bias_gradient import bias_gradient
        from voxkern.kernels.conv.forward import forward
        from voxkern.kernels.conv.fusion import add_bias
        from voxkern.kernels.conv.input_gradient import input_gradient
        from voxkern.kernels.conv.operand import Operand
        from voxkern.kernels.conv.upsampling import upsampled_gradient
        from voxkern.kernels.conv.weight_gradient import weight_gradient

        (input, weight, *rest), (result,), geometry = operands, results, self.geometry
        bias, history = rest if self.name == "forward" else (None, None)
        source = x = Operand(input, self.tf32, history, geometry.upsample)
        if self.name != "forward":
            source = Operand(rest[0], self.tf32)
        if self._launcher == "forward":
            forward(plan, source, weight, result, geometry, config, epilogues=add_bias(plan.contiguous(bias)))
        elif self._launcher == "input_gradient" and geometry.upsample:
            upsampled_gradient(plan, source, weight, result, geometry, config)
        elif self._launcher == "input_gradient":
            input_gradient(
                plan, source, weight, result, geometry, config, epilogues=add_bias(plan.contiguous(bias))
            )
        elif self.name == "weight_gradient":
            weight_gradient(
                plan, *((x, source) if geometry.transposed else (source, x)), result, geometry, config
            )
        else:
            bias_gradient(plan, source.tensor, result, config)

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        (input, weight, *rest), geometry, names = operands, passes[0].geometry, [one.name for one in passes]
        if names == ["forward"]:
            bias, history = rest
            whole = input if history is None else torch.cat([history, input], 2)
            return [[torch_path.forward(whole, weight, bias, geometry)]]
        found = torch_path.backward(rest[0], input, weight, geometry, [name in names for name in GRADIENTS])
        return [[gradient] for gradient in found if gradient is not None]

    def new_operands(self, device: torch.device | str) -> list[Any]:
        geometry, (batch, channels, frames, *plane) = self.geometry, self.geometry.input_shape
        input, history = (
            new_tensor((batch, channels, count, *plane), self.dtype, device, self.input_channels_last)
            for count in (frames - self.history, self.history)
        )
        weight = new_tensor(geometry.weight_shape, self.dtype, device, self.channels_last)
        if self.name != "forward":
            return [input, weight, new_tensor(geometry.output_shape, self.dtype, device, self.channels_last)]
        return [
            input,
            weight,
            input.new_empty(geometry.filters) if self.bias else None,
            history if self.history else None,
        ]

    def prepare_check(
        self, operands: list[Any], gpu: Gpu, generator: torch.Generator, widen: Widen = widened
    ) -> tuple[Tensor, float]:
        fill_exact(operands, generator)
        ((expected,),) = self.in_torch([self], widen(operands))
        return expected.round_(), rounding_allowance(expected, self.dtype)

    def useful_work(self) -> Work:
        geometry, size = self.geometry, self.dtype.itemsize
        inputs, outputs = math.prod(geometry.input_shape), math.prod(geometry.output_shape)
        if self.name == "bias_gradient":
            return Work(size * outputs)
        flops = 2 * (inputs if geometry.transposed else outputs) * geometry.in_channels * geometry.taps
        work = Work(size * (inputs + outputs + math.prod(geometry.weight_shape)), flops)
        if self._is_depthwise or (size > 2 and not self.tf32):
            return work
        return work._replace(unit="tf32" if self.tf32 else "half")

    @property
    def _launcher(self) -> str:
        """The pass of a plain convolution that does this one's work."""
        return _TRANSPOSED.get(self.name, self.name) if self.geometry.transposed else self.name

    @property
    def _is_depthwise(self) -> bool:
        return _family(self.name, self.geometry) == "depthwise"

    def _layer(self) -> ConvGeometry:
        """The geometry, less the taps that are folded afterwards."""
        if self._launcher == "forward":
            return forms.forward_layer(self.geometry)
        return forms.gradient_layer(self.geometry) if self._launcher == "input_gradient" else self.geometry

    def _product(self) -> ConvGeometry:
        if self._launcher == "input_gradient":
            return forms.gradient_product(self._layer())
        return forms.forward_product(self._layer(), self.dtype)
