"""csrc/margin.h in Triton. The reasons for each formula are there.

Kernels here loop with `while` where a bound is known only at run time, because `for` fails in the
interpreter of Triton 3.6 under NumPy 2.4.
"""

import math
from typing import TypeAlias

import triton
import triton.language as tl

from angaug.ops import backend

MASKED = tl.constexpr(backend.MASKED)
MIN_NORM = tl.constexpr(backend.MIN_NORM)
MAX_COSINE = tl.constexpr(backend.MAX_COSINE)
LOG2E = tl.constexpr(math.log2(math.e))
PI = tl.constexpr(math.pi)

# A block, a pointer or a number.
Value: TypeAlias = tl.tensor  # noqa: UP040 (Triton cannot compile a `type` alias)


@triton.jit
def double(value: tl.constexpr) -> Value:
    """tl.where and its kin would round a plain constant to float32."""
    return tl.full((), value, tl.float64)


@triton.jit
def inverse_norm(squares: Value) -> Value:
    squares = squares.to(tl.float64)
    least = double(MIN_NORM * MIN_NORM)
    return 1 / tl.sqrt(tl.where(squares < least, least, squares))


@triton.jit
def is_projected(inverse: Value) -> Value:
    return inverse < 0.999 / MIN_NORM


@triton.jit
def is_augmented(augment: Value, row: Value, rows: Value, count: Value) -> Value:
    augmented = (row < rows) & (count > 0)
    if augment is not None:
        augmented &= tl.load(augment + row, row < rows, 0) != 0
    return augmented


@triton.jit
def only_if(flag: Value, mask: Value) -> Value:
    """`mask & flag` for a scalar flag, which the interpreter of Triton 3.9 would make integers."""
    return tl.where(flag, mask, False)


@triton.jit
def owns(label: Value, classes: Value) -> Value:
    return (label >= 0) & (label < classes)


@triton.jit
def own_class(label: Value, classes: Value) -> Value:
    """The label in 32 bits, which compare in half the instructions; -1 if it is not here."""
    return tl.where(owns(label, classes), label, -1).to(tl.int32)


@triton.jit
def column_scale(inverse_norms: Value, j: Value, classes: Value, HALF: tl.constexpr) -> Value:
    """What turns columns of the matrix product into cosines; 0 for padding."""
    if HALF:
        return (j < classes).to(tl.float32)
    else:
        return tl.load(inverse_norms + j, j < classes, 0.0)


@triton.jit
def _angle(cosine: Value, sine: Value) -> Value:
    """acos to about 1e-13. The interpreter has no library that offers it."""
    x = tl.abs(cosine)
    guess = tl.sqrt(1 - x) * (1.5707288 + x * (-0.2121144 + x * (0.0742610 - x * 0.0187293)))
    guess = tl.where(cosine < 0, PI - guess, guess)  # within 7e-5 (Abramowitz and Stegun, 4.4.45)
    return guess + (sine * tl.cos(guess) - cosine * tl.sin(guess))


@triton.jit
def label_logit(
    cosine: Value, scale: Value, m1: Value, m2: Value, m3: Value
) -> tuple[Value, Value]:
    """The logit and its slope."""
    limit = double(MAX_COSINE)
    clamped = tl.abs(cosine) > limit
    inside = tl.where(clamped, tl.where(cosine < 0, -limit, limit), cosine)
    sine = tl.sqrt((1 - inside) * (1 + inside))
    angle = m1 * _angle(inside, sine) + m2
    turns = tl.floor(angle / PI)
    rest = angle - turns * PI
    slope = tl.where(clamped, 0.0, tl.sin(rest) / sine * m1 * scale)
    return (tl.cos(rest) - 2 * turns - m3) * scale, slope


@triton.jit
def pair_gain(r: Value, scale: Value) -> Value:
    return (r * LOG2E * scale).to(tl.float32)


@triton.jit
def finish_pair(
    r: Value, logit: Value, shift: Value, total: Value, moment: Value, share: Value, scale: Value
) -> tuple[Value, Value, Value, Value]:
    """The pair's share of the loss, and its offset, d_target and radial."""
    total = total.to(tl.float64)
    gap = shift.to(tl.float64) / LOG2E + tl.log(total) - logit
    small = tl.exp(-tl.abs(gap))
    loss = tl.where(gap > 0, gap, 0.0) + tl.where(small < 1e-8, small, tl.log(1 + small))
    miss = tl.where(gap > 0, 1.0, small) / (1 + small)
    mean_logit = tl.where(total == 0, 0.0, moment / (total * LOG2E))
    offset = (tl.log(share * r * scale) - (logit + loss)) * LOG2E
    weight = share * miss * (1 + (offset.to(tl.float32) - offset) / LOG2E)
    return share * loss, offset, -weight, weight * mean_logit
