"""The interface through which ops and the tuner use a pass. Each family implements it in `passes`."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from voxkern.portable.formats import conform
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Operands, Plan
from voxkern.tuning.exactness import Widen, distinct, widened
from voxkern.tuning.records import Key


class Work(NamedTuple):
    """The minimum work of a pass, whatever its kernels are."""

    bytes: int  # Each tensor that the pass needs counts once.
    flops: int = 0
    unit: str = "fma"  # On tensor cores it is "half", "tf32" or "tf32x3".


class Pass(ABC):
    """One pass of one layer at one size. It holds no tensors, so tuning cannot touch a model's."""

    name: str

    @property
    @abstractmethod
    def key(self) -> Key: ...

    @property
    def failure_key(self) -> Hashable:
        """Passes that share it go to torch together, if the kernels of one cannot be used."""
        return self.key

    @property
    def is_tunable(self) -> bool:
        return True

    @property
    def torch_may_win(self) -> bool:
        """Whether the torch fallback may take the pass over for being faster."""
        return True

    def is_empty(self, operands: Operands) -> bool:
        """Whether there is nothing to compute, as with an empty batch. Every result is then zeros."""
        return bool(operands[0].shape[0] == 0)

    @abstractmethod
    def candidates(self, gpu: Gpu) -> Sequence[Config]:
        """Return the configs that tuning compares, with the default first."""

    def default_config(self, gpu: Gpu) -> Any:
        return self.candidates(gpu)[0]

    def algorithm_for(self, config: Config, gpu: Gpu) -> str | None:
        """Return the name of the algorithm that can run this config, in a family that has algorithms."""
        return None

    def is_verified(self, config: Config) -> bool:
        """Return whether this config's algorithm has run correctly on a GPU. If not, it is checked more."""
        return True

    def is_portable(self, config: Config) -> bool:
        """Return whether this config's algorithm is for every GPU. If not, a portable one can replace it."""
        return True

    def fitted_to_fusion(self, config: Any, gpu: Gpu) -> Any:
        """Adapt a config that was measured with other fusions, so that it leaves registers for these."""
        return config

    def fitted_to_size(self, config: Any, gpu: Gpu) -> Any:
        """Redivide the work of a config from another size. Return None if its tiles do not suit this one."""
        return config

    @abstractmethod
    def new_results(self, device: torch.device | str) -> list[Tensor]:
        """Allocate the results. Checks compare the first, and a backward pass needs the rest."""

    @abstractmethod
    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        """Add the launches that fill the results to `plan`."""

    @classmethod
    @abstractmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        """Compute each pass's results in torch, in any dtype and strides. One call serves all gradients."""

    def plan(self, config: Config, operands: Operands | None = None) -> Plan:
        """Return the plan of this pass alone, for operands like these, or else like a model's."""
        plan = Plan(self.new_operands("meta") if operands is None else operands)
        results = list(map(plan.empty_like, self.new_results("meta")))
        self.build(plan, config, plan.operands, results)
        plan.finish(results)
        return plan

    def run(self, config: Config, operands: Operands) -> list[Tensor]:
        results: list[Tensor] = self.plan(config, operands).run(operands)
        return results

    def run_into(self, config: Config, operands: Operands, results: list[Tensor]) -> None:
        """Write into the caller's results, which a check has filled with NaN to show what is left out."""
        plan, count = Plan([*operands, *results]), len(operands)
        self.build(plan, config, plan.operands[:count], plan.operands[count:])
        plan.finish([])
        plan.run([*operands, *results])

    @classmethod
    def run_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        """Run `in_torch`, and give its results the dtypes and strides of the kernels'."""
        found = zip(passes, cls.in_torch(passes, operands), strict=True)
        return [list(map(conform, results, pass_.new_results("meta"))) for pass_, results in found]

    # The rest serves tuning and `voxkern inspect`, so a pass that is not tunable needs none of it.

    def new_operands(self, device: torch.device | str) -> list[Any]:
        """Allocate operands that are laid out as a model's are."""
        raise NotImplementedError

    def prepare_check(
        self, operands: list[Any], gpu: Gpu, generator: torch.Generator, widen: Widen = widened
    ) -> tuple[Tensor, float]:
        """Fill the operands. Return the right first result, and the largest error that is allowed.

        torch computes that result from the operands that `widen` gives.
        """
        raise NotImplementedError

    def agree(self, results: list[Tensor]) -> bool:
        """Return whether the other results are right, given that the first one is."""
        return True

    def prepare_timing(self, operands: Operands, generator: torch.Generator) -> None:
        """Make the checked operands like a model's, since a GPU runs faster on the check's sparse ones."""
        for operand in operands:
            if operand is not None and operand.is_floating_point():
                distinct(operand).normal_(generator=generator)

    def useful_work(self) -> Work:
        tensors = [*self.new_operands("meta"), *self.new_results("meta")]
        return Work(sum(tensor.nbytes for tensor in tensors if tensor is not None))
