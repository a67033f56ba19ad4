"""The inputs that every back end is held to, and how an answer is compared with the reference's."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

import angaug
from angaug import Margin


@dataclass
class Case:
    embeddings: torch.Tensor
    weight: torch.Tensor
    labels: torch.Tensor
    noise: torch.Tensor | None
    augment: torch.Tensor | None
    margin: Margin = field(default_factory=Margin)

    def to(self, *where):
        moved = {k: v for k, v in vars(self).items() if isinstance(v, torch.Tensor)}
        if isinstance(where[0], torch.dtype):
            moved = {k: v for k, v in moved.items() if v.is_floating_point()}
        return replace(self, **{k: v.to(*where) for k, v in moved.items()})


def random_case(rows=5, count=3, classes=37, width=24, *, share=0.6, spread=0.5, **margin):
    """`share` of the rows are augmented, by draws whose squared length is about `spread`."""
    return Case(
        torch.randn(rows, width) * 3,
        torch.randn(classes, width) * 0.01,
        torch.randint(classes, (rows,)),
        torch.randn(count, width) * (spread / width) ** 0.5 if count else None,
        None if share == 1 else torch.arange(rows).flip(0) < share * rows,
        Margin(**margin),
    )


def at_angle(case, angle):
    """Puts every embedding at this angle from its centre."""
    centres = F.normalize(case.weight[case.labels].double())
    aside = torch.randn_like(centres)
    aside = F.normalize(aside - (aside * centres).sum(1, keepdim=True) * centres)
    angle = torch.as_tensor(angle, dtype=torch.float64).reshape(-1, 1)
    return replace(case, embeddings=(7 * (angle.cos() * centres + angle.sin() * aside)).float())


def _all_opposite(classes):
    case, axis = random_case(classes=classes, spread=0.01), F.normalize(torch.randn(1, 24))
    return replace(case, embeddings=axis + 0.01 * case.embeddings, weight=3 * case.weight - axis)


def _with_zeros(embedding=None, centre=None):
    case = random_case()
    case.labels = torch.tensor([0, 1, 2, 3, 4])
    if embedding is not None:
        case.embeddings[embedding] = 0
    if centre is not None:
        case.weight[centre] = 0
    return case


def _strided():
    case = random_case()
    return Case(
        case.embeddings.T.contiguous().T,
        case.weight.repeat_interleave(2, 1)[:, ::2],
        case.labels.repeat_interleave(2)[::2],
        case.noise.T.contiguous().T,
        case.augment.repeat_interleave(3)[::3],
    )


def _close_rival():
    case = replace(random_case(scale=256, m2=0, m3=0, spread=0.01), labels=torch.arange(5))
    case = at_angle(case, 0.3)
    case.weight[-1] = case.weight[case.labels[-1]] + 5e-4
    return case


CASES = {
    "mixed_rows": random_case,
    "every_row_augmented": lambda: random_case(share=1),
    "no_row_augmented": lambda: random_case(share=0),
    "no_noise": lambda: random_case(count=0),
    "one_of_everything": lambda: random_case(1, 1, 2, 2, share=1),
    "sixty_draws": lambda: random_case(3, 60, 70, 64),
    "more_draws_than_a_block_holds": lambda: random_case(2, 131, 33, 8),
    "many_rows_few_classes": lambda: random_case(150, 2, 3, 8),
    "many_rows_and_only_the_last_augmented": lambda: random_case(200, 3, 35, 20, share=0.02),
    "one_past_the_blocks": lambda: random_case(13, 7, 193, 129),
    "several_tiles_a_thread": lambda: random_case(7, 4, 1025, 40),
    "real_width": lambda: random_case(4, 5, 50, 512),
    "repeated_labels": lambda: replace(random_case(), labels=torch.tensor([36, 0, 36, 36, 0])),
    "int32_labels": lambda: replace(random_case(), labels=torch.arange(5, dtype=torch.int32)),
    "strided_inputs": _strided,
    "scale_1": lambda: random_case(scale=1),
    "scale_256": lambda: random_case(classes=500, width=6, scale=256),
    "scale_256_with_a_close_rival": _close_rival,
    "tiny_loss": lambda: at_angle(random_case(width=256, spread=0.01), 0.2),
    "tiny_loss_at_scale_100": lambda: at_angle(random_case(width=256, spread=0.01, scale=100), 0.5),
    "small_angle": lambda: at_angle(random_case(spread=1e-6, scale=8), 1e-3),
    "angle_plus_margin_past_pi": lambda: at_angle(random_case(spread=1e-3, m2=0.5, m3=0), 2.9),
    "sphereface_past_two_pi": lambda: at_angle(random_case(spread=0.01, m1=4, m2=0, m3=0), 2.0),
    "fractional_m1_with_m2_and_m3": lambda: random_case(m1=0.9, m2=0.4, m3=0.15),
    "strong_draws": lambda: random_case(spread=100),
    "draws_of_zero": lambda: random_case(spread=0),
    "3_classes_all_opposite": lambda: _all_opposite(3),
    "127_classes_all_opposite": lambda: _all_opposite(127),
    "1025_classes_all_opposite": lambda: _all_opposite(1025),
    "zero_embedding_augmented": lambda: _with_zeros(embedding=4),
    "zero_embedding_not_augmented": lambda: _with_zeros(embedding=0),
    "zero_centre_of_a_label": lambda: _with_zeros(centre=4),
    "zero_centre_of_another_class": lambda: _with_zeros(centre=20),
}


def losses(*arguments, **options):
    return angaug.margin_loss(*arguments, reduction="none", **options)


def answer(function, case, backend, device="cpu"):
    """The output and both gradients, under a random upstream gradient whose first entry is 0."""
    case = case.to(device)
    inputs = [each.detach().requires_grad_() for each in (case.embeddings, case.weight)]
    options = {"margin": case.margin, "augment": case.augment, "backend": backend}
    output = function(*inputs, case.labels, case.noise, **options)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    if upstream.numel() > 1:
        upstream.view(-1)[0] = 0
    gradients = torch.autograd.grad(output, inputs, upstream.to(output))
    return [each.detach().cpu() for each in (output, *gradients)]


def errors(actual, exact):
    """Relative norms, so that zeros cannot pass however small the right answer is."""
    assert [each.shape for each in actual] == [each.shape for each in exact]
    pairs = zip(actual, exact, strict=True)
    return [float((a.double() - b.double()).norm() / b.double().norm()) for a, b in pairs]


def assert_close(actual, exact, tolerance=1e-4):
    found = errors(actual, exact)
    assert all(error <= tolerance for error in found), found


def assert_matches_reference(function, case, under):
    exact = answer(function, case.to(torch.float64), "reference")
    assert_close(answer(function, case, under.name, under.device), exact)
