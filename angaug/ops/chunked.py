"""The `torch` back end: the kernels' algebra in plain PyTorch, a chunk of classes at a time.

It serves any device, and float64. Names and formulas follow csrc/margin.h.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from angaug.ops import philox
from angaug.ops.backend import (
    MASKED,
    MAX_COSINE,
    MIN_NORM,
    Backend,
    Batch,
    Gradients,
    Saved,
    Upstream,
    merge_sums,
)
from angaug.ops.labels import watch

LOG2E = math.log2(math.e)


class TorchBackend(Backend):
    description = "torch (plain PyTorch, no native kernel)"

    def allocate_targets(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return like.new_empty(shape, dtype=torch.float64, device=_exact_device(like))

    def check_labels(self, batch: Batch) -> None:
        if not batch.labels.is_cuda:
            return super().check_labels(batch)
        watcher = watch(batch.labels.device)
        watcher.raise_pending()
        watcher.record(batch.labels, batch.weight.shape[0])

    def draw(self, factor: Tensor, strength: Tensor, seed: Tensor, count: int) -> Tensor:
        normals = philox.normals(seed, count, factor.shape[1], factor.dtype)
        return _product(normals, factor.T) * strength.sqrt()

    def partial_sums(self, batch: Batch, saved: Saved) -> Tensor:
        _prepare(batch, saved)
        scale = batch.margin[0]
        gain = (scale * LOG2E * saved.targets[..., :1]).to(batch.embeddings)  # (B, slots, 1)
        sums = gain.new_zeros((*gain.shape[:2], 3))
        sums[..., 0] = -2 * scale
        for _, x in _chunks(batch, saved):
            x = x.mul_(gain).clamp_(min=MASKED)
            shift = x.amax(2).clamp_(min=-2 * scale)
            terms = _exp2(x - shift[..., None])
            chunk = torch.stack([shift, terms.sum(2), terms.mul_(x).sum(2)], dim=2)
            sums = merge_sums(torch.stack([sums, chunk]))
        return sums[None]

    def finish(self, batch: Batch, saved: Saved, sums: Tensor) -> Tensor:
        scale, share = batch.margin[0], 1 / batch.slots
        r, _, logit, _ = saved.targets.unbind(2)
        shift, total, moment = _exact(merge_sums(sums)).unbind(2)
        gap = (shift + total.log2()) / LOG2E - logit
        loss, miss = torch.logaddexp(gap, torch.zeros_like(gap)), gap.sigmoid()
        mean_logit = torch.where(total == 0, 0, moment / (total * LOG2E))
        offset = (share * scale * r).log2() - (logit + loss) * LOG2E
        weight = share * miss * (1 + (offset.to(sums.dtype) - offset) / LOG2E)
        terms = [scale * LOG2E * r, offset, -weight, weight * mean_logit]
        saved.terms.copy_(torch.stack(terms, dim=2))
        return loss.mean(1).to(batch.embeddings)

    def logits(self, batch: Batch, saved: Saved) -> Tensor:
        _prepare(batch, saved)
        r, _, logit, _ = saved.targets.to(batch.embeddings).split(1, dim=2)
        logits = r.new_empty((*r.shape[:2], batch.weight.shape[0]))
        if batch.whole:
            r = r.where(_owned(batch)[0][:, None, None], math.nan)
        for classes, sums in _chunks(batch, saved):
            logits[..., classes] = torch.where(sums < MASKED / 2, logit, batch.margin[0] * r * sums)
        return logits

    def backward(self, batch: Batch, saved: Saved, upstream: Upstream, out: Gradients) -> None:
        rows, count = batch.embeddings.shape[0], batch.draws.shape[0]
        features, augmented = _features(batch), _augmented(batch)
        owned, labels = _owned(batch)
        if upstream.of_logits:
            factor = (batch.margin[0] * saved.targets[..., :1]).to(features)
            index = labels[:, None, None].expand(-1, batch.slots, 1)
            d_target = upstream.values.gather(2, index)[..., 0]
            radial = torch.zeros_like(d_target)
        else:
            factor = (upstream.values * upstream.factor).expand(rows)[:, None, None]
            d_target, radial = (saved.terms[..., 2:] * factor * owned[:, None, None]).unbind(2)

        d_units = torch.zeros_like(batch.embeddings)
        for classes, sums in _chunks(batch, saved):
            if upstream.of_logits:
                d_sums = torch.where(sums < MASKED / 2, 0, upstream.values[..., classes] * factor)
                radial += sums.mul_(d_sums).sum(2)
            else:
                gain, offset = saved.terms[..., :1], saved.terms[..., 1:2]
                d_sums = _exp2(sums.mul_(gain).add_(offset)).mul_(factor)
            d_a = d_sums.sum(1)
            d_p = d_sums.mul_(augmented[:, None, None]).sum(0)[:count]
            inverse, weight = saved.inverse_norms[classes], batch.weight[classes]
            gradient = torch.cat([d_a, d_p]) * inverse  # (B + M, chunk)
            if out.embeddings is not None:
                d_units += _product(gradient[:rows], weight)
            if out.weight is not None:
                along = (gradient * saved.products[:, classes]).sum(0) * inverse
                along *= _is_projected(inverse)
                out.weight[classes] = _product(gradient.T, features) - along[:, None] * weight

        d_embeddings, d_centres = _rows_backward(batch, saved, d_units, d_target, radial)
        if out.embeddings is not None:
            out.embeddings.copy_(d_embeddings)
        if out.weight is not None:
            out.weight.index_add_(0, labels, d_centres.to(out.weight))


def _exact_device(like: Tensor) -> torch.device:
    """Where the label's class is worked out. Apple's GPUs have no float64."""
    return torch.device("cpu") if like.device.type == "mps" else like.device


def _exact(tensor: Tensor) -> Tensor:
    return tensor.to(_exact_device(tensor)).double()


def _product(left: Tensor, right: Tensor) -> Tensor:
    """With `out`, autocast leaves the product in the inputs' type."""
    return torch.mm(left, right, out=left.new_empty((left.shape[0], right.shape[1])))


def _exp2(x: Tensor) -> Tensor:
    """In place, and 0 where the result would be denormal, which is slow on CPUs."""
    return torch.threshold_(x, math.log2(torch.finfo(x.dtype).tiny), -math.inf).exp2_()


def _inverse_norms(vectors: Tensor) -> Tensor:
    return vectors.norm(dim=1).clamp(min=MIN_NORM).reciprocal()


def _is_projected(inverse: Tensor) -> Tensor:
    return inverse < 0.999 / MIN_NORM


def _normalise(vectors: Tensor) -> tuple[Tensor, Tensor]:
    inverse = _inverse_norms(vectors)[:, None]
    return vectors * inverse, inverse


def _features(batch: Batch) -> Tensor:
    return torch.cat([_normalise(batch.embeddings)[0], batch.draws])  # (B + M, D)


def _augmented(batch: Batch) -> Tensor:
    if batch.augment is not None and len(batch.draws):
        return batch.augment
    return torch.full_like(batch.labels, len(batch.draws) > 0, dtype=torch.bool)


def _owned(batch: Batch) -> tuple[Tensor, Tensor]:
    """Which labels are here, and the labels made safe to index with."""
    labels = batch.labels.clamp(0, batch.weight.shape[0] - 1)
    return labels == batch.labels, labels


def _exact_rows(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The embeddings, their labels' centres (0 if not here) and `slots` draws, in float64."""
    owned, labels = _owned(batch)
    centres = torch.where(owned[:, None], batch.weight[labels], 0)
    draws = batch.draws if len(batch.draws) else torch.zeros_like(centres[:1])
    return _exact(batch.embeddings), _exact(centres), _exact(draws)


def _prepare(batch: Batch, saved: Saved) -> None:
    rows, classes = batch.embeddings.shape[0], batch.weight.shape[0]
    owned, labels = _owned(batch)
    saved.inverse_norms[:classes] = _inverse_norms(batch.weight)
    saved.inverse_norms[classes:] = 0
    saved.products[:, classes:] = 0
    torch.mm(_features(batch), batch.weight.T, out=saved.products[:, :classes])
    saved.products.mul_(saved.inverse_norms)
    a, index = saved.products[:rows], labels[:, None]
    a.scatter_(1, index, torch.where(owned[:, None], MASKED, a.gather(1, index)))

    scale, m1, m2, m3 = batch.margin
    embeddings, centres, q = _exact_rows(batch)
    u, w = _normalise(embeddings)[0], _normalise(centres)[0]
    augmented, owned = _augmented(batch).to(q.device)[:, None], owned.to(q.device)[:, None]
    lengths = u.square().sum(1, keepdim=True) + q.square().sum(1)  # (B, slots)
    squares = torch.maximum(lengths + 2 * u @ q.T, 1e-12 * lengths)
    r = torch.where(augmented, squares.clamp(min=MIN_NORM**2).rsqrt(), 1)
    cosine = r * ((u * w).sum(1, keepdim=True) + torch.where(augmented, w @ q.T, 0))
    inside = cosine.clamp(-MAX_COSINE, MAX_COSINE)
    angle = m1 * inside.acos() + m2
    turns = (angle / math.pi).floor()
    rest = angle - turns * math.pi
    logit = torch.where(owned, scale * (rest.cos() - 2 * turns - m3), math.nan)
    slope = scale * m1 * rest.sin() / ((1 - inside) * (1 + inside)).sqrt()
    slope = torch.where(owned & ~(cosine.abs() > MAX_COSINE), slope, 0)
    torch.stack([r, cosine, logit, slope], dim=2, out=saved.targets)


def _chunks(batch: Batch, saved: Saved) -> Iterator[tuple[slice, Tensor]]:
    """A + P, as (B, slots, chunk), for one chunk of classes after another."""
    rows, classes = batch.embeddings.shape[0], batch.weight.shape[0]
    budget = 2**20 if batch.weight.device.type == "cpu" else 2**25  # elements: cache, or launches
    size = max(32, budget // max(rows * batch.slots, batch.weight.shape[1]))
    augmented = _augmented(batch).to(saved.products.dtype)[:, None, None]
    for first in range(0, classes, size):
        chunk = slice(first, min(first + size, classes))
        a, p = saved.products[:rows, None, chunk], saved.products[rows:, chunk]
        yield chunk, torch.addcmul(a, augmented, p) if len(p) else a.clone()


def _rows_backward(
    batch: Batch, saved: Saved, d_units: Tensor, d_target: Tensor, radial: Tensor
) -> tuple[Tensor, Tensor]:
    """The embeddings' gradient, and each row's part of its centre's."""
    embeddings, centres, q = _exact_rows(batch)
    (u, inverse_u), (w, inverse_w) = _normalise(embeddings), _normalise(centres)
    augmented = _augmented(batch).to(q.device)[:, None]
    r, cosine, _, slope = saved.targets.unbind(2)
    d_cosine = _exact(d_target) * slope
    along, inward = d_cosine * r, (d_cosine * cosine + _exact(radial)) * r * r * augmented
    all_along = along.sum(1, keepdim=True)
    d_u = _exact(d_units) + all_along * w - inward.sum(1, keepdim=True) * u - inward @ q
    d_w = all_along * u + (along * augmented) @ q
    return _through_norm(d_u, u, inverse_u), _through_norm(d_w, w, inverse_w)


def _through_norm(d_unit: Tensor, unit: Tensor, inverse: Tensor) -> Tensor:
    along = (d_unit * unit).sum(1, keepdim=True) * _is_projected(inverse)
    return (d_unit - along * unit) * inverse
