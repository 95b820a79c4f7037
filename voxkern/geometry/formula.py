"""What a SimNets layer computes from a patch x and one instance's parameters.

"Anchors" are the parameters that are added to or compared with the taps, and "gains" scale the terms:

    name        anchors       gains          value
    logsumexp   offsets o     epsilon e      log(sum of exp(e * (x + o))) / e
    max         offsets o     e = 1 or -1    max(e * (x + o)) / e
    mean        offsets o     e = 1          mean(x + o)
    L1          templates t   weights w      -sum of w * |x - t|
    L2          templates t   weights w      -sum of w * (x - t)^2
"""

import math
from typing import NamedTuple

from voxkern.geometry.simnets import PatchGeometry

# The matmul algorithm pays off from these sizes up.
_MIN_MATRIX_INSTANCES = 4
_MIN_MATRIX_TAPS = 4

# Accuracy guards of the matmul algorithm. An output that fails one is recomputed term by term.
MIN_TRUSTED_SUM = math.exp(-30)  # In a smaller sum the exponentials have lost too many digits, or underflow.
MAX_CANCELLATION = 64  # the largest ratio of an expanded distance's squared terms to the distance
MAX_TF32_CANCELLATION = 8
MIN_TRUSTED_DIVERGENCE = 0.01  # below this, the derivative in epsilon suffers from cancellation


class Formula(NamedTuple):
    name: str
    normalised: bool  # MEX divides its sum by the number of taps; L2 becomes a Gaussian log-density
    outside: float  # the value of a tap beyond the input
    skips_nan: bool = False
    fudge: float = 0.0

    @property
    def is_mex(self) -> bool:
        return self.name not in ("L1", "L2")

    @property
    def op(self) -> str:
        return "mex" if self.is_mex else "similarity"

    def factorises(self, geometry: PatchGeometry) -> bool:
        """Whether the layer runs as matmuls. Forward and backward must agree, so no config decides this."""
        return (
            self.name in ("logsumexp", "L2")
            and geometry.instances >= _MIN_MATRIX_INSTANCES
            and geometry.taps >= _MIN_MATRIX_TAPS
        )
