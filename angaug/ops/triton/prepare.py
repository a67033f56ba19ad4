"""The draws, and everything else that comes before the matrix product."""

import triton
import triton.language as tl

from angaug.ops.triton.margin import (
    PI,
    Value,
    inverse_norm,
    is_augmented,
    label_logit,
    only_if,
    owns,
)

DRAW_TILE = tl.constexpr(16)  # draws and columns of Q that a program owns
TARGET_DRAWS = tl.constexpr(8)
VECTORS = tl.constexpr(8)  # rows of X or of the weight that a program owns
COLUMNS = tl.constexpr(128)  # of D, at a time


@triton.jit
def _two_normals(first: Value, second: Value) -> tuple[Value, Value]:
    radius = tl.sqrt(-2 * tl.log(((first >> 9).to(tl.float32) + 0.5) * 2.0**-23))
    angle = (2 * PI) * (((second >> 9).to(tl.float32) + 0.5) * 2.0**-23)
    return radius * tl.cos(angle), radius * tl.sin(angle)


@triton.jit(do_not_specialize=["width", "rank", "count"])
def draw_kernel(
    factor: Value, width: Value, rank: Value, row_stride: Value, column_stride: Value,
    strength: Value, seed: Value, count: Value, draws: Value,
) -> None:  # fmt: skip
    """Q = √strength · Z Fᵀ, in float32 whatever torch's TF32 setting is."""
    tiles = tl.cdiv(width, DRAW_TILE)
    d = (tl.program_id(0) % tiles).to(tl.int64) * DRAW_TILE + tl.arange(0, DRAW_TILE)
    k = (tl.program_id(0) // tiles).to(tl.int64) * DRAW_TILE + tl.arange(0, DRAW_TILE)
    zero = tl.zeros((DRAW_TILE, 16), tl.uint32)
    total = tl.zeros((DRAW_TILE, DRAW_TILE), tl.float32)
    start = 0
    while start < rank:
        group = start // 4 + tl.arange(0, 16)
        a, b, c, e = tl.philox(
            tl.load(seed),
            zero + group[None].to(tl.uint32),
            zero + k[:, None].to(tl.uint32),
            zero,
            zero,
        )
        normals = _two_normals(a, b) + _two_normals(c, e)
        for n in tl.static_range(4):
            column = (4 * group + n).to(tl.int64)[:, None]
            inside = (column < rank) & (d < width)[None]
            tile = tl.load(factor + column * column_stride + d[None] * row_stride, inside, 0.0)
            total = tl.dot(normals[n], tile, total, input_precision="ieee")
        start += 64
    inside = (k < count)[:, None] & (d < width)[None]
    tl.store(draws + k[:, None] * width + d[None], total * tl.sqrt(tl.load(strength)), inside)


@triton.jit
def _report_bad_label(labels: Value, rows: Value, classes: Value, report: Value) -> None:
    """The host waits for the device before it reads the label, so the two stores need no fence."""
    first, bad = 0, rows
    while first < rows:
        row = first + tl.arange(0, COLUMNS)
        label = tl.load(labels + row, row < rows, 0)
        bad = tl.minimum(bad, tl.min(tl.where((label < 0) | (label >= classes), row, rows)))
        first += COLUMNS
    if bad < rows:
        tl.store(report, tl.load(labels + bad))
        tl.store(report + 1, classes)


@triton.jit
def _targets(
    embedding: Value, centre: Value, draws: Value, k: Value, width: Value, augmented: Value
) -> tuple[Value, Value]:
    """r and the label's cosine, for draws k of one row."""
    xx = tl.zeros((COLUMNS,), tl.float64)
    xw, ww = xx, xx
    xq = tl.zeros((TARGET_DRAWS, COLUMNS), tl.float64)
    qw, qq = xq, xq
    start = 0
    while start < width:
        d = start + tl.arange(0, COLUMNS)
        x = tl.load(embedding + d, d < width, 0.0).to(tl.float64)
        w = tl.load(centre + d, d < width, 0.0).to(tl.float64)
        q = tl.load(draws + k[:, None] * width + d[None], only_if(augmented, d < width)[None], 0.0)
        q = q.to(tl.float64)
        xx, xw, ww = xx + x * x, xw + x * w, ww + w * w
        xq, qw, qq = xq + x[None] * q, qw + w[None] * q, qq + q * q
        start += COLUMNS
    to_u, to_w = inverse_norm(tl.sum(xx)), inverse_norm(tl.sum(ww))
    lengths = tl.sum(xx) * to_u * to_u + tl.sum(qq, 1)
    squares = lengths + 2 * tl.sum(xq, 1) * to_u
    r = inverse_norm(tl.where(squares < 1e-12 * lengths, 1e-12 * lengths, squares))
    r = tl.where(augmented, r, 1.0)
    return r, r * (tl.sum(xw) * to_u + tl.sum(qw, 1)) * to_w


@triton.jit
def _inverse_norms(vectors: Value, present: Value, width: Value, dtype: tl.constexpr) -> Value:
    squares = tl.zeros((VECTORS, COLUMNS), dtype)
    start = 0
    while start < width:
        d = start + tl.arange(0, COLUMNS)[None]
        values = tl.load(vectors[:, None] + d, present[:, None] & (d < width), 0.0).to(dtype)
        squares += values * values
        start += COLUMNS
    return inverse_norm(tl.sum(squares, 1)).to(tl.float32)


@triton.jit
def _write_scaled(
    vectors: Value, present: Value, scale: Value, width: Value, out: Value, wanted: Value
) -> None:
    start = 0
    while start < width:
        d = start + tl.arange(0, COLUMNS)[None]
        values = tl.load(vectors[:, None] + d, present[:, None] & (d < width), 0.0)
        tl.store(out[:, None] + d, values * scale[:, None], wanted[:, None] & (d < width))
        start += COLUMNS


@triton.jit(do_not_specialize=["rows", "count", "slots", "classes", "copies"])
def prepare_kernel(
    embeddings: Value, weight: Value, labels: Value, augment: Value, draws: Value,
    inverse_norms: Value, targets: Value, features: Value, centres: Value, report: Value,
    rows: Value, count: Value, slots: Value, classes: Value, width: Value, copies: Value,
    scale: Value, m1: Value, m2: Value, m3: Value,
) -> None:  # fmt: skip
    """Each program has one task: some of a row's targets, some rows of X, or some classes."""
    task = tl.program_id(0).to(tl.int64)
    feature_task = task - rows * tl.cdiv(slots, TARGET_DRAWS)
    class_task = feature_task - tl.cdiv(rows + copies * count, VECTORS)
    if report is not None:  # noqa: SIM102 (decided when compiling)
        if task == 0:
            _report_bad_label(labels, rows, classes, report)

    if feature_task < 0:
        row, k = task % rows, task // rows * TARGET_DRAWS + tl.arange(0, TARGET_DRAWS)
        label, augmented = tl.load(labels + row), is_augmented(augment, row, rows, count)
        owned = owns(label, classes)
        centre = weight + tl.where(owned, label, 0) * width
        r, cosine = _targets(
            embeddings + row * width, centre, draws, tl.minimum(k, slots - 1), width, augmented
        )
        cosine = tl.where(owned, cosine, 0.0)
        logit, slope = label_logit(cosine, scale, m1, m2, m3)
        out = targets + (row * slots + k) * 4
        tl.store(out, r, k < slots)
        tl.store(out + 1, cosine, k < slots)
        tl.store(out + 2, tl.where(owned, logit, float("nan")), k < slots)
        tl.store(out + 3, tl.where(owned, slope, 0.0), k < slots)
    elif class_task < 0:
        at = feature_task * VECTORS + tl.arange(0, VECTORS)
        is_row, is_draw = at < rows, (at >= rows) & (at < rows + copies * count)
        inverse = _inverse_norms(embeddings + at * width, is_row, width, tl.float64)
        into, source = features + at * width, draws + tl.maximum(at - rows, 0) % slots * width
        _write_scaled(embeddings + at * width, is_row, inverse, width, into, is_row)
        _write_scaled(source, is_draw, tl.full((VECTORS,), 1, tl.float32), width, into, is_draw)
    else:
        j = class_task * VECTORS + tl.arange(0, VECTORS)
        inverse = _inverse_norms(weight + j * width, j < classes, width, tl.float32)
        tl.store(inverse_norms + j, inverse)
        if centres is not None:
            _write_scaled(
                weight + j * width, j < classes, inverse, width, centres + j * width, j >= 0
            )
