"""The arithmetic that the passes share. `portable.simnets.statistics` defines scale and peak."""

import triton
import triton.language as tl

from voxkern.kernels.pack import round_finite_to_tf32, round_to_tf32
from voxkern.kernels.simnets.layer import Tables

INFINITY = tl.constexpr(float("inf"))
MIN_EXPONENT = tl.constexpr(-1e4)  # replaces -inf, which would give NaN when multiplied by a power of 0


@triton.jit
def load_epsilon(tables: Tables) -> tl.tuple:
    """Return epsilon's sign and magnitude. For either sign, the kernels maximise sign * (x + o)."""
    epsilon = tl.load(tables.gains)
    return tl.where(epsilon < 0, -1.0, 1.0).to(epsilon.dtype), tl.abs(epsilon)


@triton.jit
def exp(u: tl.tensor) -> tl.tensor:
    # tl.exp spends three more instructions on denormal results, which no sum that passes the guard needs.
    return tl.exp2(u * 1.4426950408889634)


@triton.jit
def exponents(values: tl.tensor, peaks: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """Return the exponents for a matmul. A non-finite peak makes all powers 0, which fails the guard."""
    return tl.maximum((values - peaks) * rate, MIN_EXPONENT)  # this maximum drops NaN


@triton.jit
def gaps(terms: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """Return `terms - peak`, with 0 where both are the same infinity."""
    return tl.where(terms == peak, 0.0, terms - peak)


@triton.jit
def expm1(u: tl.tensor, power: tl.tensor) -> tl.tensor:
    """Return exp(u) - 1, given `power` = exp(u). libdevice's expm1 does not run in the interpreter."""
    TERMS: tl.constexpr = 13 if u.dtype == tl.float64 else 6
    series = tl.full(u.shape, 1.0, u.dtype)
    for order in tl.static_range(TERMS, 1, -1):
        series = 1 + series * u * (1 / order)
    return tl.where(u > -0.25, series * u, power - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The quotient undoes the rounding of 1 + x.
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def present(values: tl.tensor, x: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Return `values`, with 0 where x is a NaN that the layer skips."""
    if LAYER.skips_nan:
        values = tl.where(x == x, values, 0.0)
    return values


@triton.jit
def any_of(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def split_tf32(tile: tl.tensor) -> tl.tuple:
    """Split into high and low TF32 parts. The low part is NaN if the value is not finite."""
    high = round_finite_to_tf32(tile)
    return high, tile - high


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    if LAYER.precision == "tf32x3":
        # Triton's own tf32x3 spends instructions on keeping infinities, which the guards reject anyway.
        a_high, a_low = split_tf32(a)
        b_high, b_low = split_tf32(b)
        part = tl.dot(a_high, b_low, tl.dot(a_low, b_high, input_precision="tf32"), input_precision="tf32")
        acc += tl.dot(a_high, b_high, part, input_precision="tf32")  # tensor cores truncate as they add
    elif LAYER.precision == "tf32":
        acc = tl.dot(round_to_tf32(a), round_to_tf32(b), acc, input_precision="tf32")
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee", out_dtype=acc.dtype)
    return acc


@triton.jit
def matmul_weights(dy: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return dy * scale, or NaN for an output computed term by term, which makes its tile fall back."""
    return tl.where(scale >= 0, dy * scale, float("nan"))


@triton.jit
def mex_derivative(
    x: tl.tensor,
    offsets: tl.tensor,
    scale: tl.tensor,
    peak: tl.tensor,
    peaks: tl.tuple,
    tables: Tables,
    LAYER: tl.constexpr,
) -> tl.tensor:
    """Return MEX's derivative in a term, without the output's scale. `peaks` are the matmul algorithm's."""
    sign, rate = load_epsilon(tables)
    x, offsets = sign * x, sign * offsets
    if LAYER.factorised:
        x, offsets = x - tl.where(scale > 0, peaks[0], 0.0), offsets - tl.where(scale > 0, peaks[1], 0.0)
    terms = x + offsets
    if LAYER.name == "mean":
        derivative = tl.full(terms.shape, 1 / LAYER.length, terms.dtype)
    elif LAYER.name == "max":
        derivative = (terms == peak).to(terms.dtype)
    else:
        derivative = exp(gaps(terms, peak) * rate)
    return derivative


@triton.jit
def distances(differences: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    """Return a similarity's term before it is weighted, and that term's derivative."""
    if LAYER.name == "L1":
        sign = (differences > 0).to(differences.dtype) - (differences < 0).to(differences.dtype)
        result = (tl.abs(differences), sign)
    else:
        result = (differences * differences, 2 * differences)
    return result
