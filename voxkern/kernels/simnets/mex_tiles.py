"""A tile of MEX outputs, computed by matmuls or term by term.

Let a be a patch's largest x and b an instance's largest offset, both multiplied by epsilon's sign. Then

    sum of exp(rate * (x + o)) = exp(rate * (a + b)) * sum of exp(rate * (x - a)) * exp(rate * (o - b))

Both algorithms return the output and the statistics scale, peak and slope. The compiler drops those that are
not stored.
"""

import triton
import triton.language as tl

from voxkern.geometry import formula
from voxkern.kernels.simnets.patches import OutputTile, load_patches, table_offset
from voxkern.kernels.simnets.terms import (
    INFINITY,
    MIN_EXPONENT,
    any_of,
    dot,
    exp,
    expm1,
    exponents,
    gaps,
    load_epsilon,
    log1p,
)

MIN_TRUSTED_SUM = tl.constexpr(formula.MIN_TRUSTED_SUM)
_MIN_TRUSTED_DIVERGENCE = tl.constexpr(formula.MIN_TRUSTED_DIVERGENCE)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _terms(tile: OutputTile, tap: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    source, rows, tables, region, instance = tile
    sign, _ = load_epsilon(tables)
    tap = tl.cast(tap, instance.dtype)
    x = load_patches(source, rows, tap, 0, LAYER)
    offsets = tl.load(tables.anchors + table_offset(region, instance, tap, LAYER)).to(x.dtype)
    return sign * x + sign * offsets


@triton.jit
def log_mean(total: tl.tensor, excess: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Return log(total / taps). `excess` is total - taps, summed in a way that avoids cancellation."""
    return tl.where(
        total > LAYER.length / 2, log1p(excess * (1 / LAYER.length)), tl.log(total * (1 / LAYER.length))
    )


@triton.jit
def _divergences(distance: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """Return (v e^v - e^v + 1) / rate^2 at v = rate * distance. Its mean over the taps is the slope."""
    TERMS: tl.constexpr = 16 if distance.dtype == tl.float64 else 9
    v = distance * rate
    v = tl.where(v < MIN_EXPONENT, MIN_EXPONENT, v)
    series = tl.full(v.shape, 1.0, v.dtype)
    for order in tl.static_range(TERMS, 2, -1):
        series = 1 + series * v * ((order - 1) / (order * (order - 2)))
    closed = ((v - 1) * exp(v) + 1) * (1 / rate / rate)
    return tl.where(tl.abs(v) < 0.5, 0.5 * series * distance * distance, closed)


@triton.jit
def mex_exactly(tile: OutputTile, LAYER: tl.constexpr, RESULTS: tl.constexpr) -> tl.tuple:
    """Compute [instances, rows] term by term. Finding the peak first saves one exponential per term."""
    source, rows, tables, _, instance = tile
    sign, rate = load_epsilon(tables)
    zeros = tl.zeros((instance.shape[0], rows.sample.shape[1]), source.outside.dtype)
    total, excess, slope, peak = zeros, zeros, zeros, zeros - INFINITY
    if LAYER.name == "mean":
        for tap in range(LAYER.length):
            total += _terms(tile, tap, LAYER)
        output = total / LAYER.length
    else:
        for tap in range(LAYER.length):
            peak = maximum(peak, _terms(tile, tap, LAYER))
        output = peak

    if LAYER.name == "max" and RESULTS > 1:
        for tap in range(LAYER.length):
            total += (_terms(tile, tap, LAYER) == peak).to(total.dtype)
    if LAYER.name == "logsumexp":
        for tap in range(LAYER.length):
            exponent = gaps(_terms(tile, tap, LAYER), peak) * rate
            power = exp(exponent)
            total += power
            if LAYER.normalised:
                excess += expm1(exponent, power)
            elif RESULTS > 3:
                slope += power * tl.maximum(exponent, MIN_EXPONENT)
                excess += tl.where(exponent < 0, power, 0.0)  # the sum without the peak's own term
        log = log_mean(total, excess, LAYER) if LAYER.normalised else tl.log(total)
        output += log / rate
        if LAYER.normalised and RESULTS > 3:
            for tap in range(LAYER.length):
                slope += _divergences(gaps(_terms(tile, tap, LAYER), peak) - log / rate, rate)
            slope /= LAYER.length
        else:
            slope = (slope / total - tl.where(total < 2, log1p(excess), log)) / rate / rate
        slope = tl.where(tl.abs(peak) == INFINITY, 0.0, slope)
    return sign * output, -1 / total, peak, slope


@triton.jit
def _load_operands(tile: OutputTile, step: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    """Load x [rows, taps] and offsets [instances, taps], times epsilon's sign, and the mask of taps."""
    source, rows, tables, region, instance = tile
    sign, _ = load_epsilon(tables)
    first, lane = tl.cast(step, instance.dtype) * LAYER.block_taps, tl.arange(0, LAYER.block_taps)[None, :]
    tap = first + lane
    x = load_patches(source, rows, first, lane, LAYER)
    offsets = tl.load(tables.anchors + table_offset(region, tl.trans(instance), tap, LAYER)).to(x.dtype)
    return sign * x, sign * offsets, (tap < LAYER.length) | (LAYER.length % LAYER.block_taps == 0)


@triton.jit
def find_peaks(tile: OutputTile, steps: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    """Return the peaks a [rows, 1] and b [instances, 1]."""
    source, rows, _, _, instance = tile
    max_x = tl.full((rows.sample.shape[0], LAYER.block_taps), -INFINITY, source.outside.dtype)
    max_offsets = tl.full((instance.shape[1], LAYER.block_taps), -INFINITY, source.outside.dtype)
    for step in range(steps):
        x, offsets, _is_tap = _load_operands(tile, step, LAYER)
        max_x, max_offsets = maximum(max_x, x), maximum(max_offsets, offsets)
    return peaks_of(max_x), peaks_of(max_offsets)


@triton.jit
def peaks_of(values: tl.tensor) -> tl.tensor:
    """Return each row's maximum, which is infinite if the row holds a NaN."""
    return tl.max(tl.where(values == values, values, INFINITY), 1)[:, None]


@triton.jit
def _sum_over_taps(
    tile: OutputTile, peaks: tl.tuple, steps: tl.tensor, LAYER: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    """Sum exp(u + v), or the variant that KIND names. u and v are the exponents of x and of the offsets."""
    x_peaks, offset_peaks = peaks
    _, rate = load_epsilon(tile.tables)
    acc = tl.zeros((x_peaks.shape[0], offset_peaks.shape[0]), rate.dtype)
    offsets_excess = tl.full((offset_peaks.shape[0], LAYER.block_taps), 0.0, rate.dtype)
    for step in range(steps):
        x, offsets, is_tap = _load_operands(tile, step, LAYER)
        u, v = exponents(x, x_peaks, rate), exponents(offsets, offset_peaks, rate)
        x_powers, offset_powers = exp(u), tl.where(is_tap, exp(v), 0.0)
        if KIND == "powers":
            acc = dot(x_powers, tl.trans(offset_powers), acc, LAYER)
        elif KIND == "excess":  # exp(u + v) - 1 = (exp(u) - 1) exp(v) + (exp(v) - 1), all of one sign
            acc = dot(expm1(u, x_powers), tl.trans(offset_powers), acc, LAYER)
            offsets_excess += tl.where(is_tap, expm1(v, offset_powers), 0.0)
        else:  # (u + v) exp(u + v)
            acc = dot(x_powers * u, tl.trans(offset_powers), acc, LAYER)
            acc = dot(x_powers, tl.trans(offset_powers * v), acc, LAYER)
    if KIND == "excess":
        acc += tl.sum(offsets_excess, 1)[None, :]
    return acc


@triton.jit
def mex_by_matmul(
    tile: OutputTile,
    peaks: tl.tuple,
    exists: tl.tensor,
    steps: tl.tensor,
    LAYER: tl.constexpr,
    RESULTS: tl.constexpr,
) -> tl.tuple:
    """Return the results as [rows, instances], and how many of them, from the first, passed the guards."""
    x_peaks, offset_peaks = peaks
    sign, rate = load_epsilon(tile.tables)
    total = _sum_over_taps(tile, peaks, steps, LAYER, "powers")
    trusted = tl.where(any_of(exists & (total < MIN_TRUSTED_SUM)), 0, RESULTS)
    if LAYER.normalised:
        cancels = any_of(exists & (total > LAYER.length / 2))
        excess = _sum_over_taps(tile, peaks, tl.where(cancels, steps, 0), LAYER, "excess")
        log = log_mean(total, excess, LAYER)
    else:
        log = tl.log(total)
    scale, slope = 1 / total, log
    if RESULTS > 3:
        moment = scale * _sum_over_taps(tile, peaks, steps, LAYER, "moments")
        slope = (moment - log) / rate / rate
        if LAYER.normalised:
            is_flat = any_of(exists & (moment - log < (1 - moment) * _MIN_TRUSTED_DIVERGENCE))
            trusted = tl.where(is_flat, tl.minimum(trusted, 3), trusted)
    output = sign * (x_peaks + tl.trans(offset_peaks) + log * (1 / rate))
    return (output, scale, tl.zeros_like(scale), slope), trusted
