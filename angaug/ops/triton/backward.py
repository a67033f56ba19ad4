"""The backward pair pass, and what follows the matrix products."""

import triton
import triton.language as tl

from angaug.ops.triton.margin import (
    MASKED,
    Value,
    column_scale,
    inverse_norm,
    is_augmented,
    is_projected,
    only_if,
    own_class,
    owns,
)

PAIR_CLASSES = tl.constexpr(32)
CLASSES = tl.constexpr(8)  # rows of the weight's gradient that a program owns
COLUMNS = tl.constexpr(128)  # of D, at a time


@triton.jit(do_not_specialize=["rows", "count", "slots", "classes"])
def logit_terms_kernel(
    labels: Value, augment: Value, products: Value, inverse_norms: Value, targets: Value,
    terms: Value, upstream: Value, rows: Value, count: Value, slots: Value, classes: Value,
    stride: Value, scale: Value, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a pair."""
    pair = tl.program_id(0).to(tl.int64)
    row, d_logits = pair // slots, upstream + pair * classes
    label, radial = tl.load(labels + row), tl.zeros((1024,), tl.float32)
    first = tl.where(is_augmented(augment, row, rows, count), 0, classes)
    while first < classes:
        j = first + tl.arange(0, 1024)
        other = (j < classes) & (j != label)
        y = tl.load(products + row * stride + j, other, 0.0)
        y += tl.load(products + (rows + pair % slots) * stride + j, other, 0.0)
        y *= column_scale(inverse_norms, j, classes, HALF)
        radial += tl.load(d_logits + j, other, 0.0) * y
        first += 1024
    factor = (tl.load(targets + 4 * pair) * scale).to(tl.float32)
    tl.store(terms + 4 * pair, factor)
    tl.store(terms + 4 * pair + 2, tl.load(d_logits + label, owns(label, classes), 0.0))
    tl.store(terms + 4 * pair + 3, factor * tl.sum(radial))


@triton.jit(do_not_specialize=["step", "rows", "count", "slots", "classes", "copies"])
def pair_backward_kernel(
    labels: Value, augment: Value, products: Value, inverse_norms: Value, terms: Value,
    upstream: Value, gradient: Value, radial: Value, step: Value, factor: Value,
    rows: Value, count: Value, slots: Value, classes: Value, stride: Value, copies: Value,
    OF_LOGITS: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns 32 classes and a range of rows, with P and dP of 64 draws in registers."""
    program, tiles = tl.program_id(0), stride // PAIR_CLASSES
    j, copy = program % tiles * PAIR_CLASSES + tl.arange(0, PAIR_CLASSES), program // tiles
    copy = copy.to(tl.int64)
    inside, to_cosine = j < classes, column_scale(inverse_norms, j, classes, HALF)
    along = tl.zeros((PAIR_CLASSES,), tl.float32)
    first = 0
    while first < slots:
        k = first + tl.arange(0, 64)[:, None]
        p = tl.load(products + (rows + k).to(tl.int64) * stride + j, (k < count) & inside, 0.0)
        p *= to_cosine
        d_p = tl.zeros((64, PAIR_CLASSES), tl.float32)
        row, end = rows * copy // copies, rows * (copy + 1) // copies
        while row < end:
            other = inside & (j != own_class(tl.load(labels + row), classes))
            a = tl.where(
                other, tl.load(products + row * stride + j, other, 0.0) * to_cosine, MASKED
            )
            augmented, own = is_augmented(augment, row, rows, count), terms + 4 * row * slots
            if OF_LOGITS:
                d = tl.load(upstream + (row * slots + k) * classes + j, (k < slots) & other, 0.0)
                d *= tl.load(own + 4 * k, k < slots, 0.0)
                d_p += tl.where(augmented, d, 0.0)
                d_a = tl.sum(d, 0)
            else:
                weight = tl.load(upstream + row * step) * factor
                if augmented:
                    offset = tl.load(own + 4 * k + 1, k < slots, -float("inf"))
                    d = tl.exp2(tl.load(own + 4 * k, k < slots, 0.0) * (a[None] + p) + offset)
                    d_p += weight * d
                    d_a = weight * tl.sum(d, 0)
                else:
                    d_a = tl.where(
                        first == 0, weight * tl.exp2(tl.load(own) * a + tl.load(own + 1)), 0.0
                    )
            along += d_a * a
            out = gradient + row * stride + j
            earlier = tl.load(out, only_if(first > 0, inside), 0.0).to(tl.float32)
            if first > 0:
                tl.debug_barrier()  # several warps load what one of them stores
            tl.store(out, tl.where(inside, earlier + d_a * to_cosine, 0.0))
            row += 1
        along += tl.sum(d_p * p, 0)
        tl.store(gradient + (rows + copy * count + k) * stride + j, d_p * to_cosine, k < count)
        tl.debug_barrier()
        first += 64
    tl.store(radial + copy * stride + j, along)


@triton.jit(do_not_specialize=["step", "rows", "count", "slots", "classes"])
def row_backward_kernel(
    embeddings: Value, weight: Value, labels: Value, augment: Value, draws: Value, targets: Value,
    terms: Value, upstream: Value, scratch: Value, d_embeddings: Value, d_centres: Value,
    step: Value, factor: Value, rows: Value, count: Value, slots: Value, classes: Value,
    width: Value, OF_LOGITS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a row, in float64: its norms, then its pulls, then the projections."""
    row = tl.program_id(0).to(tl.int64)
    label, augmented = tl.load(labels + row), is_augmented(augment, row, rows, count)
    owned = owns(label, classes)
    x_at, w_at = embeddings + row * width, weight + tl.where(owned, label, 0) * width
    if OF_LOGITS:
        pairs, of_row = slots, 1.0
    else:
        pairs = tl.where(owned, tl.where(augmented, count, 1), 0)
        of_row = tl.load(upstream + row * step) * factor

    to_u, to_w = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    on_u, on_w = to_u, to_w
    for sweep in tl.static_range(3):
        for_u, for_w = tl.zeros((COLUMNS,), tl.float64), tl.zeros((COLUMNS,), tl.float64)
        start = 0
        while start < width:
            d = start + tl.arange(0, COLUMNS)
            inside, kept = d < width, scratch + 2 * row * width + d
            x = tl.load(x_at + d, inside, 0.0).to(tl.float64)
            w = tl.load(w_at + d, only_if(owned, inside), 0.0).to(tl.float64)
            if sweep == 0:
                for_u, for_w = for_u + x * x, for_w + w * w
            elif sweep == 1:
                drawn = only_if(augmented, inside)
                pulled = draws + d, drawn, width, targets, terms, row * slots, pairs
                d_u, d_w = _pulls(*pulled, x * to_u, w * to_w, of_row, augmented)
                if d_embeddings is not None:
                    d_u += tl.load(d_embeddings + row * width + d, inside, 0.0)
                tl.store(kept, d_u, inside)
                tl.store(kept + width, d_w, inside)
                for_u, for_w = for_u + d_u * x, for_w + d_w * w
            else:
                if d_embeddings is not None:
                    d_x = (tl.load(kept, inside, 0.0) - on_u * x) * to_u
                    tl.store(d_embeddings + row * width + d, d_x, inside)
                d_centre = (tl.load(kept + width, inside, 0.0) - on_w * w) * to_w
                tl.store(d_centres + row * width + d, d_centre, inside)
            start += COLUMNS
        if sweep == 0:
            to_u, to_w = inverse_norm(tl.sum(for_u)), inverse_norm(tl.sum(for_w))
        elif sweep == 1:
            on_u = tl.where(is_projected(to_u), tl.sum(for_u) * to_u * to_u, 0.0)
            on_w = tl.where(is_projected(to_w), tl.sum(for_w) * to_w * to_w, 0.0)
            tl.debug_barrier()


@triton.jit
def _pulls(
    columns: Value, drawn: Value, width: Value, targets: Value, terms: Value, first_pair: Value,
    pairs: Value, u: Value, w: Value, of_row: Value, augmented: Value,
) -> tuple[Value, Value]:  # fmt: skip
    """What a row's pairs add to some columns of the gradients of u and w."""
    d_u = tl.zeros((16, COLUMNS), tl.float64)
    d_w = d_u
    first = 0
    while first < pairs:
        k = first + tl.arange(0, 16).to(tl.int64)[:, None]
        at, used = 4 * (first_pair + k), k < pairs
        r, cosine = tl.load(targets + at, used, 0.0), tl.load(targets + at + 1, used, 0.0)
        d_cosine = (
            tl.load(targets + at + 3, used, 0.0) * tl.load(terms + at + 2, used, 0.0) * of_row
        )
        radial = tl.load(terms + at + 3, used, 0.0).to(tl.float64) * of_row
        inward = tl.where(augmented, (d_cosine * cosine + radial) * r * r, 0.0)
        moved = u[None] + tl.load(columns[None] + k * width, used & drawn[None], 0.0)
        d_u += d_cosine * r * w[None] - inward * moved
        d_w += d_cosine * r * moved
        first += 16
    return tl.sum(d_u, 0), tl.sum(d_w, 0)


@triton.jit
def _next_row(labels: Value, start: Value, rows: Value, low: Value) -> Value:
    """The first row from `start` whose label is among this program's classes, or `rows`."""
    found = rows
    while (start < rows) & (found == rows):
        row = start + tl.arange(0, 512)
        label = tl.load(labels + row, row < rows, -1)
        found = tl.min(tl.where((label >= low) & (label < low + CLASSES), row, rows))
        start += 512
    return found


@triton.jit(do_not_specialize=["rows", "classes", "copies"])
def class_backward_kernel(
    weight: Value, labels: Value, inverse_norms: Value, radial: Value, d_centres: Value,
    d_weight: Value, rows: Value, classes: Value, width: Value, stride: Value, copies: Value,
    HALF: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a few classes, and adds their rows in order, so every run is the same."""
    low = tl.program_id(0).to(tl.int64) * CLASSES
    j = low + tl.arange(0, CLASSES)[:, None]
    inverse, along = tl.load(inverse_norms + j), tl.zeros((CLASSES, 1), tl.float32)
    copy = 0
    while copy < copies:
        along += tl.load(radial + j + copy * stride)
        copy += 1
    along = tl.where(is_projected(inverse), along * inverse * inverse, 0.0)
    first_row = _next_row(labels, rows * 0, rows, low)
    start = 0
    while start < width:
        d = start + tl.arange(0, COLUMNS)[None]
        inside = (j < classes) & (d < width)
        total = tl.load(d_weight + j * width + d, inside, 0.0)
        if HALF:
            total *= inverse
        total -= along * tl.load(weight + j * width + d, inside, 0.0)
        row = first_row
        while row < rows:
            part = tl.load(d_centres + row.to(tl.int64) * width + d, d < width, 0.0)
            total += tl.where(j == tl.load(labels + row), part, 0.0)
            row = _next_row(labels, row + 1, rows, low)
        tl.store(d_weight + j * width + d, total, inside)
        start += COLUMNS
