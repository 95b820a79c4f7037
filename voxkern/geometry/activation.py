"""The activation that ends a fused op."""

from typing import NamedTuple

NAMES = ("none", "relu", "leaky_relu", "prelu", "silu", "gelu", "gelu_tanh")


class Activation(NamedTuple):
    name: str  # one of NAMES
    slope: float  # of "leaky_relu". A PReLU's slopes are a tensor, which is handed on separately

    @property
    def keeps_sign(self) -> bool:
        """Whether its derivative can be read from its result, so that its input need not be saved."""
        return self.name in ("none", "relu") or (self.name == "leaky_relu" and self.slope >= 0)

    @property
    def saves_output(self) -> bool:
        """Whether a fused convolution's backward pass reads the output."""
        return self.keeps_sign and self.name != "none"


NO_ACTIVATION = Activation("none", 0.0)
