"""A convolution problem as a pass: its tuning key, its operands, its torch fallback and its launch plan."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from voxkern.geometry.activation import NO_ACTIVATION, Activation
from voxkern.geometry.arguments import PADDING_MODES
from voxkern.geometry.conv import MAX_PARTS, ConvGeometry
from voxkern.kernels.conv import algorithms, config
from voxkern.kernels.conv.depthwise.config import DepthwiseConfig, DepthwiseGradientConfig
from voxkern.kernels.conv.interface import Algorithm, ConvTensors
from voxkern.kernels.conv.problem import ConvProblem, direction_of, is_depthwise
from voxkern.portable import conv as fallback
from voxkern.portable import coords as coords_fallback
from voxkern.portable.activation import activate
from voxkern.portable.formats import accumulator_dtype, new_tensor
from voxkern.portable.norm.batch_norm_kernels import BatchNormKernels, are_preferred
from voxkern.portable.norm.moments import channel_moments, new_channel_moments
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import ALIGNMENT, Operands, Plan
from voxkern.runtime.settings import tf32_allowed
from voxkern.tuning.exactness import Widen, fill_exact, inexact_allowance, rounding_allowance, widened
from voxkern.tuning.fields import ABSENT, DTYPES, FLAG, LAYOUTS, SIZES
from voxkern.tuning.interface import Pass, Work
from voxkern.tuning.lookup import config_for
from voxkern.tuning.records import Key, KeyShape, dtype_name, layout_name, register
from voxkern.tuning.tables import findings_for

GRADIENTS = ("input_gradient", "weight_gradient", "bias_gradient")
_OTHER_MODES = ("time_padding_mode", "height_padding_mode")
_FUSIONS = ("bias", "history", "parts", "residual", "activation", "keeps_sums", "gives_moments", "normed")


def _check_key(key: Key) -> None:
    layer = dict(key.layer)
    groups, channels = layer["groups"], (layer["in_channels"], layer["out_channels"])
    if any(count % groups for count in channels):
        raise ValueError("groups must divide in_channels and out_channels")
    geometry = ConvGeometry(1, groups, channels[0] // groups, channels[1] // groups, (), "zeros")
    if layer["precision"] == "tf32" and (layer["dtype"] != "float32" or is_depthwise(geometry)):
        raise ValueError('precision must be "ieee" unless the layer is float32 and not depthwise')
    for field in _OTHER_MODES:
        if layer.get(field) == layer["padding_mode"]:
            raise ValueError(f"{field} must be left out if it is the padding_mode")
    family, name = key.pass_name.split(".")
    if family != "coord_conv" and family != (right := _family(name, geometry)):
        raise ValueError(f"this layer's pass is {right}.{name}")


def _without_fusions(layer: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that decide the main loop. Once repacked, a "mixed" layer is a channels-last one."""
    plain = {name: value for name, value in layer.items() if name not in _FUSIONS}
    return plain | {"layout": layer["layout"].replace("mixed", "channels_last")}


def _config_type_of(key: Key, name: str) -> type[Config] | None:
    direction = direction_of(key.pass_name.split(".")[1], "transposed" in dict(key.layer))
    types = {algorithm.name: algorithm.config_types.get(direction) for algorithm in algorithms.ALGORITHMS}
    return types.get(name)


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
    config_type_of=_config_type_of,
)
_RARE = (True, ABSENT)
_ACTIVATIONS = ("relu", "leaky_relu", "silu", "gelu", "gelu_tanh")
_KEYS = PLAIN_KEYS.with_fields(transposed=_RARE, upsampled=_RARE, normed=("none", *_ACTIVATIONS, ABSENT))
_FORWARD_KEYS = _KEYS.with_fields(
    bias=FLAG,
    history=_RARE,
    parts=(*range(2, MAX_PARTS + 1), ABSENT),
    residual=_RARE,
    activation=(*_ACTIVATIONS, ABSENT),
    keeps_sums=_RARE,
    gives_moments=_RARE,
)

register("conv3d", config.REVISION, _FORWARD_KEYS, forward=config.ConvConfig)
register("conv3d", config.REVISION, _KEYS, input_gradient=config.ConvConfig)
register("conv3d", config.REVISION, _KEYS, weight_gradient=config.WeightGradientConfig)
register("conv3d", config.REVISION, _KEYS, bias_gradient=config.BiasGradientConfig)
register("depthwise", config.REVISION, _FORWARD_KEYS, forward=DepthwiseConfig)
register("depthwise", config.REVISION, _KEYS, input_gradient=DepthwiseConfig)
register("depthwise", config.REVISION, _KEYS, weight_gradient=DepthwiseGradientConfig)


def _family(name: str, geometry: ConvGeometry) -> str:
    return "depthwise" if name != "bias_gradient" and is_depthwise(geometry) else "conv3d"


class ConvOperands(NamedTuple):
    """The operands of every convolution pass. Those that a pass does not take are None."""

    inputs: Sequence[Tensor]  # They are concatenated along the channels.
    weight: Tensor
    bias: Any = None
    cache: Any = None  # It has the channels of all the inputs.
    residual: Any = None
    affine: Any = None  # [2, filters]: scales and offsets
    coefficients: Any = None  # [3, N, C]: the norm's means, scales and shifts
    extent: Any = None  # CoordConv's
    grad_output: Any = None

    def flatten(self) -> list[Any]:
        """Return the operands as `Pass` and `Plan` take them."""
        return [*self.inputs, *self[1:]]

    @classmethod
    def unflatten(cls, operands: Operands) -> Self:
        inputs = len(operands) - len(cls._fields) + 1
        return cls(operands[:inputs], *operands[inputs:])


@dataclass(frozen=True)
class ConvPass(ConvProblem, Pass):
    @property
    def key(self) -> Key:
        geometry, fusion = self.geometry, self.fusion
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
        # These are left out where they do not apply, so that keys from older files still match. `affine`
        # does not change the main loop, so it has no field.
        rare = {
            "transposed": geometry.transposed,
            "time_padding_mode": geometry.time_padding_mode,
            "height_padding_mode": geometry.height_padding_mode,
            "upsampled": geometry.upsample is not None,
            "history": fusion.cache > 0,
            "parts": len(fusion.parts) > 1 and len(fusion.parts),
            "normed": fusion.normed and fusion.normed.name,
            "residual": fusion.residual,
            "keeps_sums": fusion.keeps_sums,
            "activation": fusion.activation != NO_ACTIVATION and fusion.activation.name,
            "gives_moments": fusion.gives_moments,
        }
        layer |= {name: value for name, value in rare.items() if value}
        if fusion.coords:  # The bias joins the coordinates' table at no cost, so it has no field.
            layer |= {"rank": fusion.coords.rank, "radius": fusion.coords.radius}
        elif self.name == "forward":
            layer["bias"] = fusion.bias
        family = "coord_conv" if fusion.coords else _family(self.name, geometry)
        return Key.of(f"{family}.{self.name}", layer, geometry.batch, size)

    @property
    def torch_may_win(self) -> bool:
        """CoordConv's torch fallback would widen half-precision tensors, and let TF32 round the radius."""
        coords = self.fusion.coords
        return coords is None or (self.dtype.itemsize >= 4 and not coords.radius)

    def default_config(self, gpu: Gpu) -> Any:
        return next(self._runnable(gpu)).default_config(self, gpu)

    def candidates(self, gpu: Gpu) -> Sequence[Config]:
        return [config for algorithm in self._runnable(gpu) for config in algorithm.candidates(self, gpu)]

    def algorithm_for(self, config: Config, gpu: Gpu) -> str | None:
        for algorithm in self._runnable(gpu):
            if algorithm.config_types[self.direction] is type(config):
                return algorithm.name if algorithm.fits(self, config, gpu) else None
        return None

    def _runnable(self, gpu: Gpu) -> Iterator[Algorithm]:
        unbuildable = findings_for(gpu).unbuildable
        return (
            algorithm for algorithm in algorithms.runnable(self, gpu) if algorithm.name not in unbuildable
        )

    def is_verified(self, config: Config) -> bool:
        return algorithms.for_config(self, config).is_verified

    def is_portable(self, config: Config) -> bool:
        return algorithms.for_config(self, config).is_portable

    def fitted_to_size(self, config: Any, gpu: Gpu) -> Any:
        return algorithms.for_config(self, config).fitted_to_size(self, config, gpu)

    def fitted_to_fusion(self, config: Any, gpu: Gpu) -> Any:
        return algorithms.for_config(self, config).fitted_to_fusion(self, config, gpu)

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        geometry, fusion = self.geometry, self.fusion
        shape = {
            "forward": geometry.output_shape,
            "input_gradient": geometry.input_shape,
            "weight_gradient": geometry.weight_shape,
            "bias_gradient": (geometry.filters,),
        }[self.name]
        volumes = 1 + fusion.keeps_sums
        results = [new_tensor(shape, self.dtype, device, self.channels_last) for _ in range(volumes)]
        return [*results, new_channel_moments(results[0])] if fusion.gives_moments else results

    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        from voxkern.kernels.conv.fusion import normalise
        from voxkern.kernels.conv.operand import Operand

        named, geometry, fusion = ConvOperands.unflatten(operands), self.geometry, self.fusion
        prologue = normalise(named.coefficients, fusion.normed, self.dtype) if fusion.normed else None
        counts = [part.shape[1] for part in named.inputs]
        caches = named.cache.split(counts, 1) if fusion.cache else [None] * len(counts)
        x = [
            Operand(part, self.tf32, cache, geometry.upsample, prologue)
            for part, cache in zip(named.inputs, caches, strict=True)
        ]
        dy = Operand(named.grad_output, self.tf32)
        if geometry.transposed and self.direction != "bias":
            x, dy = [dy], x[0]
        # CoordConv's epilogue applies the rest of the weight.
        weight = named.weight[:, : geometry.in_channels] if fusion.coords else named.weight
        epilogues = self._epilogues(plan, named, results)
        moments = results[-1] if fusion.gives_moments else None
        algorithms.build(plan, self, config, ConvTensors(x, weight, dy, results[0], epilogues, moments))

    def _epilogues(self, plan: Plan, named: ConvOperands, results: list[Tensor]) -> list[Any]:
        from voxkern.kernels.conv import fusion
        from voxkern.kernels.coords.epilogue import coordinate_epilogue

        if coords := self.fusion.coords:
            first = [coordinate_epilogue(plan, named.weight, named.bias, named.extent, self.geometry, coords)]
        else:
            first = [*fusion.add_bias(plan.contiguous(named.bias))]
        residual = _laid_out_like(plan, results[0], named.residual) if self.fusion.residual else None
        return [
            *first,
            *fusion.scale_and_offset(plan.contiguous(named.affine)),
            *fusion.add_residual(residual),
            *fusion.keep_sums(results[1] if self.fusion.keeps_sums else None),
            *fusion.apply_activation(self.fusion.activation),
        ]

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        named, geometry, fusion = ConvOperands.unflatten(operands), passes[0].geometry, passes[0].fusion
        x = named.inputs[0] if len(named.inputs) == 1 else torch.cat([*named.inputs], 1)
        if fusion.cache:
            x = torch.cat([named.cache, x], 2)
        if fusion.normed:
            x = _normalise(x, named.coefficients, fusion.normed, passes[0].channels_last)
        if passes[0].name != "forward":
            wanted = [any(pass_.name == name for pass_ in passes) for name in GRADIENTS]
            found = fallback.backward(named.grad_output, x, named.weight, geometry, wanted)
            return [[gradient] for gradient in found if gradient is not None]
        if fusion.coords:
            sums = coords_fallback.forward(x, named.weight, named.bias, named.extent, geometry, fusion.coords)
        else:
            sums = fallback.forward(x, named.weight, named.bias, geometry)
        if fusion.affine:
            scale, offset = named.affine[:, :, None, None, None]
            torch.addcmul(offset, sums, scale, out=sums)
        if fusion.residual:
            sums += named.residual
        output = activate(sums, fusion.activation, inplace=not fusion.keeps_sums)
        results = [output, sums] if fusion.keeps_sums else [output]
        return [[*results, channel_moments(output)] if fusion.gives_moments else results]

    def new_operands(self, device: torch.device | str) -> list[Any]:
        def new(*shape: int, dtype: torch.dtype = self.dtype) -> Tensor:
            return new_tensor(shape, dtype, device, self.channels_last)

        def new_input(channels: int, frames: int) -> Tensor:
            return new_tensor((batch, channels, frames, *plane), self.dtype, device, self.input_channels_last)

        geometry, fusion, wide = self.geometry, self.fusion, accumulator_dtype(self.dtype)
        batch, channels, frames, *plane = geometry.input_shape
        filters, own, *kernel = geometry.weight_shape
        return ConvOperands(
            [new_input(count, frames - fusion.cache) for count in fusion.parts or [channels]],
            new(filters, own + (fusion.coords.channels if fusion.coords else 0), *kernel),
            bias=new(geometry.filters) if fusion.bias else None,
            cache=new_input(channels, fusion.cache) if fusion.cache else None,
            residual=new(*geometry.output_shape) if fusion.residual else None,
            affine=new(2, geometry.filters, dtype=wide) if fusion.affine else None,
            coefficients=new(3, batch, channels, dtype=wide) if fusion.normed else None,
            grad_output=None if self.name == "forward" else new(*geometry.output_shape),
        ).flatten()

    def prepare_check(
        self, operands: list[Any], gpu: Gpu, generator: torch.Generator, widen: Widen = widened
    ) -> tuple[Tensor, float]:
        fill_exact(operands, generator)
        fusion = self.fusion
        bare = self.fused(activation=NO_ACTIVATION, keeps_sums=False, gives_moments=False)
        with tf32_allowed(conv=False, matmul=False) if fusion.coords else contextlib.nullcontext():
            ((sums,),) = self.in_torch([bare], widen(operands))
        has_integer_sums = not (fusion.normed or fusion.coords)
        expected = activate(sums.round_() if has_integer_sums else sums, fusion.activation)
        if has_integer_sums and not fusion.parts:
            return expected, rounding_allowance(expected, self.dtype)
        return expected, inexact_allowance(expected, self.dtype, self.tf32 and fusion.normed is not None)

    def agree(self, results: list[Tensor]) -> bool:
        if not self.fusion.gives_moments:
            return True
        # One sample at a time, since the float32 copy may have to fit beside a model's activations.
        expected = [torch.var_mean(sample.float(), (1, 2, 3), correction=0)[::-1] for sample in results[0]]
        return torch.allclose(results[-1].mT, torch.stack(list(map(torch.stack, expected))), 1e-3, 1e-3)

    def useful_work(self) -> Work:
        geometry, size = self.geometry, self.dtype.itemsize
        inputs, outputs = math.prod(geometry.input_shape), math.prod(geometry.output_shape)
        if self.direction == "bias":
            return Work(size * outputs)
        flops = 2 * (inputs if geometry.transposed else outputs) * geometry.in_channels * geometry.taps
        outputs *= 1 + self.fusion.residual + self.fusion.keeps_sums
        work = Work(size * (inputs + outputs + math.prod(geometry.weight_shape)), flops)
        if is_depthwise(geometry) or (size > 2 and not self.tf32):
            return work
        return work._replace(unit="tf32" if self.tf32 else "half")

    def prologue_wins(self, gpu: Gpu) -> bool:
        """Return whether this normed forward pass should replace the norm's last pass and a plain one.

        The prologue runs on each load of an element, so it must be cheap, and the layer bound by memory. This
        rule has not been timed.
        """
        geometry, chosen, normed = self.geometry, self.default_config(gpu), self.fusion.normed
        is_narrow = max(geometry.in_channels, geometry.out_channels) <= 32
        if not (is_narrow and isinstance(chosen, config.ConvConfig) and chosen.diagonal and chosen.lines > 2):
            return False
        plain = self.fused(normed=None)
        if not algorithms.for_config(plain, config_for(plain, gpu)).supports(self):
            return False  # The prologue would cost the layer its fastest algorithm.
        _, height, width = (axis.output_size for axis in geometry.axes)
        rows = math.ceil(height / chosen.lines) * width
        tiles_have_one_sample = geometry.batch == 1 or rows % chosen.block_m == height * width % 32 == 0
        return tiles_have_one_sample and normed is not None and normed.name in ("none", "relu", "leaky_relu")


def _normalise(x: Tensor, coefficients: Tensor, activation: Activation, channels_last: bool) -> Tensor:
    if are_preferred(x):
        kernels = BatchNormKernels(x, per_sample=True, channels_last=channels_last)
        normed = kernels.affine(kernels.dense(x), *coefficients)
    else:
        mean, scale, shift = coefficients[..., None, None, None]
        normed = torch.addcmul(shift, x - mean, scale)
    return activate(normed, activation, inplace=True).to(x.dtype)


def _laid_out_like(plan: Plan, output: Tensor, residual: Tensor) -> Tensor:
    steps = zip(output.shape, output.stride(), residual.stride(), strict=True)
    if residual.data_ptr() % ALIGNMENT == 0 and all(size == 1 or own == other for size, own, other in steps):
        return residual
    copy = plan.empty_like(output)
    plan.call(Tensor.copy_, copy, residual)
    return copy
