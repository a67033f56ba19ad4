"""The forward pair pass, the merging of its ranges, and the logits."""

import triton
import triton.language as tl

from angaug.ops.triton.margin import (
    MASKED,
    Value,
    column_scale,
    finish_pair,
    is_augmented,
    only_if,
    own_class,
    pair_gain,
)

SUMS_ROWS = tl.constexpr(4)
SUMS_DRAWS = tl.constexpr(32)
LOGITS_CLASSES = tl.constexpr(256)


@triton.jit
def _range_sums(
    products: Value, inverse_norms: Value, targets: Value, sums: Value,
    row: Value, label: Value, augmented: Value, first_draw: Value, begin: Value, end: Value,
    rows: Value, count: Value, slots: Value, stride: Value, scale: Value,
    DRAWS: tl.constexpr, CLASSES: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """A (row, draw, class) tile, summed element by element and reduced once, at the end."""
    k = first_draw + tl.arange(0, DRAWS)
    wide_row = row.to(tl.int64)[:, None]
    a_rows, p_rows = products + wide_row * stride, products + (rows + k).to(tl.int64) * stride
    pair, present = wide_row * slots + k[None], (row < rows)[:, None] & (k < slots)[None]
    r = tl.load(targets + 4 * pair, present, 1.0)
    gain, mixed = pair_gain(r, scale)[:, :, None], augmented.to(tl.float32)[:, None, None]
    shift = tl.zeros((SUMS_ROWS, DRAWS), tl.float32)
    total = tl.zeros((SUMS_ROWS, DRAWS, CLASSES), tl.float32)
    moment = total

    # Sweep 0 finds the largest logit. It is skipped where the sums fit float32 unshifted, which
    # takes a small r too: r multiplies the products' rounding error.
    for sweep in tl.static_range(2):
        if sweep == 1 or (scale > 64) | (tl.max(r) > (8 if HALF else 1e3)):
            top = tl.full((SUMS_ROWS, DRAWS, CLASSES), MASKED, tl.float32)
            first = begin
            while first < end:
                j = first + tl.arange(0, CLASSES)
                to_cosine, inside = column_scale(inverse_norms, j, end, HALF)[None], (j < end)[None]
                a = tl.load(a_rows + j, inside & (row < rows)[:, None], 0)
                a = tl.where(inside & (j[None] != label[:, None]), a * to_cosine, MASKED)
                y = a[:, None, :]
                if DRAWS > 1:
                    at = p_rows[:, None] + j
                    y += mixed * (tl.load(at, inside & (k < count)[:, None], 0) * to_cosine)[None]
                if sweep == 0:
                    top = tl.maximum(top, y)
                else:
                    term = tl.exp2(gain * y - shift[:, :, None])
                    total += term
                    moment += term * y
                first += CLASSES
            if sweep == 0:
                shift = tl.maximum(tl.max(gain * top, 2), -2 * scale)

    tl.store(sums + 3 * pair, shift, present)
    tl.store(sums + 3 * pair + 1, tl.sum(total, 2), present)
    tl.store(sums + 3 * pair + 2, tl.sum(moment, 2) * pair_gain(r, scale), present)


@triton.jit(do_not_specialize=["rows", "count", "slots", "classes"])
def pair_sums_kernel(
    labels: Value, augment: Value, products: Value, inverse_norms: Value, targets: Value,
    sums: Value, rows: Value, count: Value, slots: Value, classes: Value, stride: Value,
    span: Value, scale: Value, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a few rows, some draws and a range of classes."""
    ranges, groups = tl.cdiv(classes, span), tl.cdiv(slots, SUMS_DRAWS)
    program = tl.program_id(0)
    part, first_draw = program % ranges, program // ranges % groups * SUMS_DRAWS
    row = program // ranges // groups * SUMS_ROWS + tl.arange(0, SUMS_ROWS)
    label, augmented = tl.load(labels + row, row < rows, 0), is_augmented(augment, row, rows, count)
    label, begin = own_class(label, classes), part * span
    end = begin + tl.minimum(span, classes - begin)
    shared = (
        products, inverse_norms, targets, sums + 3 * part.to(tl.int64) * rows * slots,
        row, label, augmented, first_draw, begin, end, rows, count, slots, stride, scale,
    )  # fmt: skip
    if tl.max(augmented.to(tl.int32)) > 0:
        _range_sums(*shared, SUMS_DRAWS, 32, HALF)
    elif first_draw == 0:
        _range_sums(*shared, 1, 256, HALF)


@triton.jit(do_not_specialize=["rows", "count", "slots", "ranges"])
def finish_kernel(
    augment: Value, targets: Value, sums: Value, terms: Value, losses: Value,
    rows: Value, count: Value, slots: Value, ranges: Value, scale: Value,
) -> None:  # fmt: skip
    """A program owns a row."""
    row = tl.program_id(0).to(tl.int64)
    pairs = tl.where(is_augmented(augment, row, rows, count), count, 1)
    loss = tl.zeros((64,), tl.float64)
    first = 0
    while first < slots:
        k = first + tl.arange(0, 64)
        pair, used = row * slots + k, k < pairs
        total = tl.zeros((64,), tl.float32)
        shift, moment = total - 2 * scale, total
        start = 0
        while start < ranges:
            part = start + tl.arange(0, 16).to(tl.int64)[:, None]
            at, present = (
                sums + 3 * (part * rows * slots + pair[None]),
                (part < ranges) & used[None],
            )
            shifts = tl.load(at, present, MASKED)
            higher = tl.maximum(shift, tl.max(shifts, 0))
            old, new = tl.exp2(shift - higher), tl.exp2(shifts - higher[None])
            total = old * total + tl.sum(new * tl.load(at + 1, present, 0.0), 0)
            moment = old * moment + tl.sum(new * tl.load(at + 2, present, 0.0), 0)
            shift = higher
            start += 16
        r, logit = (
            tl.load(targets + 4 * pair, used, 1.0),
            tl.load(targets + 4 * pair + 2, used, 0.0),
        )
        share, offset, d_target, radial = finish_pair(
            r, logit, shift, total, moment, 1 / pairs.to(tl.float64), scale
        )
        loss += tl.where(used, share, 0.0)
        fields = pair_gain(r, scale), offset, d_target, radial
        for n in tl.static_range(4):
            tl.store(terms + 4 * pair + n, tl.where(used, fields[n], 0.0), k < slots)
        first += 64
    tl.store(losses + row, tl.sum(loss))


@triton.jit(do_not_specialize=["rows", "count", "slots", "classes"])
def logits_kernel(
    labels: Value, augment: Value, products: Value, inverse_norms: Value, targets: Value,
    logits: Value, rows: Value, count: Value, slots: Value, classes: Value, stride: Value,
    scale: Value, WHOLE: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a row and some classes."""
    program = tl.program_id(0).to(tl.int64)
    row, j = program % rows, (program // rows * LOGITS_CLASSES + tl.arange(0, LOGITS_CLASSES))[None]
    label, augmented = tl.load(labels + row), is_augmented(augment, row, rows, count)
    is_label = j == label
    if WHOLE:
        is_label |= (label < 0) | (label >= classes)
    to_cosine = column_scale(inverse_norms, j, classes, HALF)
    a = tl.load(products + row * stride + j, j < classes, 0.0)
    first = 0
    while first < slots:
        k = first + tl.arange(0, 8).to(tl.int64)[:, None]
        pair, inside = row * slots + k, (k < slots) & (j < classes)
        factor = (tl.load(targets + 4 * pair, k < slots, 0.0) * scale).to(tl.float32)
        logit = tl.load(targets + 4 * pair + 2, k < slots, 0.0).to(tl.float32)
        p = tl.load(products + (rows + k) * stride + j, only_if(augmented, inside), 0.0)
        values = tl.where(is_label, logit, factor * ((a + p) * to_cosine))
        tl.store(logits + pair * classes + j, values, inside)
        first += 8
