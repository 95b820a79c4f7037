"""The activation function at the end of a fused op."""

from typing import NamedTuple

NAMES = ("none", "relu", "leaky_relu", "prelu", "silu", "gelu", "gelu_tanh")


class Activation(NamedTuple):
    name: str  # one of NAMES
    slope: float  # used by "leaky_relu"; a PReLU's slopes are a tensor, which is passed separately

    @property
    def keeps_sign(self) -> bool:
        """Whether the derivative can be computed from the output, so the input need not be saved."""
        return self.name in ("none", "relu") or (self.name == "leaky_relu" and self.slope >= 0)

    @property
    def saves_output(self) -> bool:
        """Whether a fused convolution's backward pass reads the output."""
        return self.keeps_sign and self.name != "none"


NO_ACTIVATION = Activation("none", 0.0)
