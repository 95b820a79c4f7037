"""The SimNets modules. Their parameters take their shapes from the first input, or from a checkpoint."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedParameter, is_lazy

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments, simnets
from voxkern.nn import _clustering
from voxkern.nn._initialisers import Initializer, check_initializer, fill
from voxkern.nn._parameters import placement
from voxkern.ops.simnets import (
    checked_input,
    mex,
    mex_formula,
    mex_offsets_shape,
    or_default,
    similarity,
    similarity_formula,
)
from voxkern.portable.formats import accumulator_dtype


class _LazyModule(LazyModuleMixin, torch.nn.Module):
    """A lazy module that assumes 2D, if its size arguments allow that, until it sees its first input."""

    strides: tuple[int, ...]
    blocks: tuple[int, ...]
    padding: Any
    _sizes: Callable[..., dict[str, Any]]  # expands the given sizes for a rank
    _leading_axes: ClassVar[int]  # a parameter's non-spatial axes; also the longest size argument in 2D
    _given: Mapping[str, Any] = MappingProxyType({})  # a module that 0.1.0 pickled lacks this attribute

    def _take_sizes(self, **given: Any) -> None:
        self._given = {name: _frozen(value) for name, value in given.items()}
        longest = max(len(size) if isinstance(size, tuple) else 1 for size in self._given.values())
        self._rank = 2 if longest <= self._leading_axes else 3
        vars(self).update(self._sizes(self._rank, **self._given))

    def _fit_rank(self, input: Tensor, name: str = "input") -> None:
        """Expand the sizes for the input's rank, or for that of the parameters if they already exist."""
        rank, table = checked_input(input, name).dim() - 2, next(self.parameters())
        if not is_lazy(table):
            rank = table.dim() - self._leading_axes
        if self._given and rank != self._rank and rank in simnets.SPATIAL_NAMES:
            vars(self).update(self._sizes(rank, **self._given), _rank=rank)

    def _replicate_for_data_parallel(self) -> Any:
        # torch's lazy modules avoid the mixin's error by changing their class once they are initialised.
        owner = LazyModuleMixin if self.has_uninitialized_params() else torch.nn.Module
        return owner._replicate_for_data_parallel(self)


class Mex(_LazyModule):
    """`voxkern.mex` with learnt `offsets`. Arguments that it shares with that function mean the same.

    Passing None for one of those selects this module's default.

    Args:
        padding: also "valid", or "same" for half a block on every axis, the channels included.
        normalize_offsets: subtract each block's logsumexp from the offsets, so that in softmax mode the
            layer is a mixture with those log-weights.
        offsets_initializer: "dirichlet" for the logarithm of a draw over each block, "random_normal",
            "ones", "zeros", a number, or a function that fills the tensor it is given or returns values.
        dirichlet_alpha: the concentration of that draw.
        learn_epsilon: make `epsilon`, which must then be finite, a parameter.
    """

    __module__ = "voxkern.nn"  # Pickled models record this name, so it is the public one.
    _leading_axes = 3
    shared_offset_region: tuple[int, ...]
    unshared_offset_region: tuple[int, ...]

    def __init__(
        self,
        num_instances: int,
        padding: str | Sequence[int] | None = (0,),
        strides: Sequence[int] | None = (1,),
        blocks: Sequence[int] | None = (1,),
        epsilon: float | None = 1.0,
        use_unshared_regions: bool | None = True,
        shared_offset_region: int | Sequence[int] | None = (-1,),
        unshared_offset_region: int | Sequence[int] | None = (-1,),
        softmax_mode: bool | None = False,
        blocks_out_of_bounds_value: float | None = 0.0,
        blocks_round_down: bool | None = True,
        normalize_offsets: bool = False,
        offsets_initializer: Initializer = "dirichlet",
        *,
        dirichlet_alpha: float = 1.0,
        learn_epsilon: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        formula, _ = mex_formula(epsilon, softmax_mode, blocks_out_of_bounds_value)
        learn_epsilon = arguments.flag("learn_epsilon", learn_epsilon, False)
        self.initial_epsilon = float(or_default(epsilon, 1.0))
        if learn_epsilon and not math.isfinite(self.initial_epsilon):
            raise ArgumentError(f"epsilon must be finite with learn_epsilon=True, but got {epsilon}")
        self.dirichlet_alpha = arguments.number("dirichlet_alpha", dirichlet_alpha)
        if not 0 < self.dirichlet_alpha < math.inf:
            raise ArgumentError(f"dirichlet_alpha must be positive, but got {dirichlet_alpha}")
        self.num_instances = arguments.integer("num_instances", num_instances, 1, arguments.WINDOW_BITS)
        self._take_sizes(
            padding=or_default(padding, (0,)),
            strides=or_default(strides, (1,)),
            blocks=or_default(blocks, (1,)),
            shared_offset_region=or_default(shared_offset_region, -1),
            unshared_offset_region=or_default(unshared_offset_region, -1),
        )
        self.use_unshared_regions = arguments.flag("use_unshared_regions", use_unshared_regions, True)
        self.softmax_mode = bool(softmax_mode)
        self.blocks_out_of_bounds_value = formula.outside
        self.blocks_round_down = arguments.flag("blocks_round_down", blocks_round_down, True)
        self.normalize_offsets = arguments.flag("normalize_offsets", normalize_offsets, False)
        self.offsets_initializer = check_initializer("offsets_initializer", offsets_initializer)

        place = placement(device, dtype)
        self.offsets: Tensor = UninitializedParameter(**place)
        place["dtype"] = accumulator_dtype(self.offsets.dtype)
        self.epsilon: float | Tensor = (
            torch.nn.Parameter(torch.tensor(self.initial_epsilon, **place))
            if learn_epsilon
            else self.initial_epsilon
        )

    def initialize_parameters(self, input: Tensor) -> None:
        self._fit_rank(input)
        if isinstance(self.offsets, UninitializedParameter):
            shape = [int(size) for size in input.shape]
            blocks = simnets.expand("blocks", self.blocks, shape[1:])
            offsets_shape = mex_offsets_shape(shape, self.num_instances, blocks, **self._window(blocks))
            _check_size(*offsets_shape)
            fill(self.offsets, self.offsets_initializer, offsets_shape, self.dirichlet_alpha, first=2)

    def reset_parameters(self) -> None:
        if not is_lazy(self.offsets):
            fill(self.offsets, self.offsets_initializer, alpha=self.dirichlet_alpha, first=2)
        if isinstance(self.epsilon, Tensor):
            fill(self.epsilon, self.initial_epsilon)

    def forward(self, input: Tensor) -> Tensor:
        offsets = self.offsets
        if self.normalize_offsets:
            offsets = offsets.flatten(2).log_softmax(2).view_as(offsets)
        _check_rank(input, len(self.blocks) - 1)
        blocks = simnets.expand("blocks", self.blocks, input.shape[1:])
        return mex(
            input,
            offsets,
            self.num_instances,
            self.softmax_mode,
            blocks=blocks,
            epsilon=self.epsilon,
            blocks_out_of_bounds_value=self.blocks_out_of_bounds_value,
            **self._window(blocks),
        )

    def extra_repr(self) -> str:
        epsilon = "learnt" if isinstance(self.epsilon, Tensor) else self.epsilon
        region = "unshared_offset_region" if self.use_unshared_regions else "shared_offset_region"
        shown = ("blocks", "strides", "padding", region, "softmax_mode", "normalize_offsets")
        return f"{self.num_instances}, {_settings(self, shown)}, epsilon={epsilon}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            try:
                return fn(tensor)
            except RuntimeError as error:
                # `model.to(memory_format=torch.channels_last)` takes the 5-D offsets for a volume, and fails.
                if "rank 4" not in str(error):
                    raise
                return fn(tensor.flatten(2)).view(tensor.shape)

        return super()._apply(convert, recurse)

    def _sizes(self, rank: int, padding: Any, strides: Any, blocks: Any, **regions: Any) -> dict[str, Any]:
        unknown = (-1,) * (1 + rank)
        sizes = {
            "padding": _padding_name(padding)
            if isinstance(padding, str)
            else simnets.mex_padding(padding, rank),
            "strides": simnets.expand("strides", strides, unknown),
            "blocks": (full := simnets.expand("blocks", blocks, unknown)),
        }
        _check_size(self.num_instances, *map(abs, full))
        return sizes | {name: simnets.region_sizes(name, value, rank) for name, value in regions.items()}

    def _window(self, blocks: Sequence[int]) -> dict[str, Any]:
        return {
            "padding": _sides(self.padding, blocks),
            "strides": self.strides,
            # A module that 0.1.0 pickled may hold None, which meant False there.
            "blocks_round_down": bool(self.blocks_round_down),
            "use_unshared_regions": bool(self.use_unshared_regions),
            "shared_offset_region": self.shared_offset_region,
            "unshared_offset_region": self.unshared_offset_region,
        }


class Similarity(_LazyModule):
    """`voxkern.similarity` with learnt `templates`, and the absolute values of learnt `weights`.

    Arguments that it shares with that function mean the same, but `strides` defaults to 1. `padding` also
    takes "valid", or "same" for half a block. The initialisers take the same forms as `Mex`'s.
    """

    __module__ = "voxkern.nn"
    _leading_axes = 2

    def __init__(
        self,
        num_instances: int,
        similarity_function: str | None = "L2",
        strides: int | Sequence[int] | None = 1,
        blocks: int | Sequence[int] | None = 3,
        padding: str | int | Sequence[int] | None = "same",
        normalization_term: bool | None = False,
        normalization_term_fudge: float | None = 0.001,
        ignore_nan_input: bool | None = False,
        out_of_bounds_value: float | None = 0.0,
        templates_initializer: Initializer = "random_normal",
        weights_initializer: Initializer = "ones",
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        formula = similarity_formula(
            similarity_function,
            normalization_term,
            normalization_term_fudge,
            ignore_nan_input,
            out_of_bounds_value,
        )
        self.num_instances = arguments.integer("num_instances", num_instances, 1, arguments.WINDOW_BITS)
        self.similarity_function = formula.name
        self._take_sizes(
            strides=or_default(strides, 1), blocks=or_default(blocks, 3), padding=or_default(padding, "same")
        )
        self.normalization_term = formula.normalised
        self.normalization_term_fudge = formula.fudge
        self.ignore_nan_input = formula.skips_nan
        self.out_of_bounds_value = formula.outside
        self.templates_initializer = check_initializer("templates_initializer", templates_initializer)
        self.weights_initializer = check_initializer("weights_initializer", weights_initializer)

        place = placement(device, dtype)
        self.templates: Tensor = UninitializedParameter(**place)
        self.weights: Tensor = UninitializedParameter(**place)

    def initialize_parameters(self, input: Tensor) -> None:
        self._fit_rank(input)
        shape = (self.num_instances, int(input.shape[1]), *self.blocks)
        for parameter, initializer in self._initialised:
            if isinstance(parameter, UninitializedParameter):
                simnets.similarity_geometry(input.shape, shape, self.strides, self.padding)
                fill(parameter, initializer, shape)

    def reset_parameters(self) -> None:
        for parameter, initializer in self._initialised:
            if not is_lazy(parameter):
                fill(parameter, initializer)

    @torch.no_grad()
    def initialize_from_data(
        self, data: Tensor | Iterable[Any], method: str = "gmm", *, max_patches: int = 100_000
    ) -> None:
        """Fit the templates to patches of this layer's inputs. It needs scikit-learn.

        Args:
            data: a tensor of images or volumes, or an iterable of batches. If a batch is a tuple or a list,
                as from a DataLoader, its first item is used.
            method: "kmeans" sets the templates alone. "gmm" fits a mixture of diagonal Gaussians, and
                also sets the weights to match each component's spread.
            max_patches: the size of the random sample that is fitted. Patches that are not finite, or
                that reach into the padding, are left out. torch's seed determines the sample and the fit.
        """
        fit = _clustering.fitter(method)
        patches = _clustering.sample_patches(data, self._window_for, self.num_instances, max_patches)
        if not is_lazy(self.templates) and patches.shape[1] != self.templates.shape[1]:
            raise ArgumentError(
                f"data must have {self.templates.shape[1]} channels, but has {patches.shape[1]}"
            )
        means, variances = fit(patches, self.num_instances)
        self.initialize_parameters(patches)
        self.templates.copy_(means)
        if variances is not None:
            # These are the weights for which exp(similarity) has those variances.
            if self.similarity_function == "L1":
                weights = (2 / variances).sqrt()
            else:
                weights = (1.0 if self.normalization_term else 0.5) / variances
            self.weights.copy_(weights.clamp(max=torch.finfo(self.weights.dtype).max))

    def forward(self, input: Tensor) -> Tensor:
        if self.templates.shape[0] != self.num_instances:  # A lazy module takes a checkpoint of any shape.
            raise ArgumentError(
                f"templates must hold num_instances={self.num_instances}, "
                f"but has shape {tuple(self.templates.shape)}"
            )
        _check_rank(input, len(self.blocks))
        return similarity(
            input,
            self.templates,
            self.weights.abs(),
            self.similarity_function,
            self.blocks,
            self.strides,
            self.padding,
            self.normalization_term,
            self.normalization_term_fudge,
            self.ignore_nan_input,
            self.out_of_bounds_value,
        )

    def extra_repr(self) -> str:
        shown = ["similarity_function", "blocks", "strides", "padding"]
        shown += ["normalization_term", "ignore_nan_input"]
        return f"{self.num_instances}, {_settings(self, shown)}"

    def _sizes(self, rank: int, strides: Any, blocks: Any, padding: Any) -> dict[str, Any]:
        strides = simnets.spatial("strides", strides, rank, 1)
        blocks = simnets.spatial("blocks", blocks, rank, 1)
        _check_size(self.num_instances, *blocks)
        padding = _sides(_padding_name(padding), blocks) if isinstance(padding, str) else padding
        return {"strides": strides, "blocks": blocks, "padding": simnets.spatial("padding", padding, rank, 0)}

    def _window_for(self, batch: Tensor) -> tuple[Sequence[int], Sequence[int]]:
        self._fit_rank(batch, "data")
        _check_rank(batch, len(self.blocks), "data")
        return self.blocks, self.strides

    @property
    def _initialised(self) -> list[tuple[Tensor, Initializer]]:
        return [(self.templates, self.templates_initializer), (self.weights, self.weights_initializer)]


def _frozen(value: Any) -> Any:
    return arguments.listed(value) if arguments.is_sequence(value) else value


def _check_rank(input: Tensor, rank: int, name: str = "input") -> None:
    if checked_input(input, name).dim() != 2 + rank:
        raise ArgumentError(
            f"{name} must be (N, C, {simnets.SPATIAL_NAMES[rank].upper()}) for this layer, "
            f"but has shape {tuple(input.shape)}"
        )


def _check_size(*sizes: int) -> None:
    arguments.check_elements("num_instances, blocks and padding", "a parameter", sizes)


def _padding_name(padding: str) -> str:
    if padding.lower() not in ("same", "valid"):
        raise ArgumentError(f"padding must be numbers, 'same' or 'valid', but got {padding!r}")
    return padding.lower()


def _sides(padding: str | tuple[int, ...], blocks: Sequence[int]) -> tuple[int, ...]:
    if isinstance(padding, str):
        return tuple(block // 2 if padding == "same" else 0 for block in blocks)
    return padding


def _settings(module: torch.nn.Module, names: Sequence[str]) -> str:
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in names)
