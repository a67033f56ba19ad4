"""`angaug info`: what can run on this machine, and whether it gives the reference's answers."""

import importlib.metadata
import platform
import warnings
from functools import partial

import torch
from torch import Tensor

from angaug.ops.functional import margin_logits, margin_loss
from angaug.ops.selection import LOADERS, BackendUnavailable, choose
from angaug.ops.values import Gaussian
from angaug.training import hardware

_TOLERANCE = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.08}


def print_info(device: torch.device) -> list[str]:
    """Returns the back ends that run and are wrong."""
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    print(f"angaug {importlib.metadata.version('angaug')}, {versions}")
    details = f"{torch.get_num_threads()} threads"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        details = f"sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    precision = hardware.pick_precision(device)
    print(f"Device: {hardware.device_name(device)} ({device}, {details}); trains in {precision}")
    with warnings.catch_warnings(action="ignore"):  # the reasons follow
        print(f'backend="auto" picks: {choose("auto", device, torch.float32).description}')

    print("\nThe worst relative error of loss, logits and gradients, against the reference:")
    wrong = []
    for name in LOADERS:
        where = torch.device("cpu") if name == "cpu" else device
        try:
            choose(name, where, torch.float32)
            half = "bf16" if name == "cpu" else hardware.pick_precision(where)
            precisions = dict.fromkeys(["fp32", half])
            errors = {each: _worst_error(name, where, each) for each in precisions}
        except BackendUnavailable as reason:
            print(f"  {name:8}unavailable: {str(reason).partition('cannot run: ')[2]}")
            continue
        except Exception as error:  # a card that nobody has tried may fail in any way
            right, found = False, f"{type(error).__name__}: {error}"
        else:
            right = all(error <= _TOLERANCE[each] for each, error in errors.items())
            found = ", ".join(f"{error:.0e} in {each}" for each, error in errors.items())
        print(f"  {name:8}{'ok' if right else 'WRONG'}: {found}")
        wrong += [] if right else [name]
    return wrong


def _worst_error(backend: str, device: torch.device, precision: str) -> float:
    """Draws included: the reference makes its own, on the CPU. The sizes fill no block evenly."""
    generator = torch.Generator().manual_seed(0)
    random = partial(torch.randn, generator=generator)
    embeddings, weight, factor = random(11, 72), random(301, 72), random(72, 72) / 100
    labels, augment = torch.randint(301, (11,), generator=generator), torch.arange(11) % 3 > 0

    def answer(name: str, where: torch.device, half: bool) -> list[Tensor]:
        x, w = (each.detach().to(where).requires_grad_() for each in (embeddings, weight))
        inputs = x, w
        noise, results = Gaussian(factor.to(where), 37, seed=5), []
        for function in (margin_loss, margin_logits):
            with torch.autocast(where.type, hardware.DTYPES[precision], enabled=half):
                rows = labels.to(where), noise
                output = function(*inputs, *rows, augment=augment.to(where), backend=name)
            results += [output.detach(), *torch.autograd.grad(output.square().mean(), inputs)]
        return [each.cpu() for each in results]

    actual = answer(backend, device, precision != "fp32")
    pairs = zip(actual, answer("reference", torch.device("cpu"), False), strict=True)
    return float(torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in pairs]).max())
