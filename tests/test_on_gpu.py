"""What only a real card can show."""

import pytest
import torch
from cases import answer, assert_close, losses, random_case

from angaug import AugmentedMarginHead, Gaussian, margin_logits, margin_loss

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    pytest.mark.parametrize("backend", ["gpu_cuda", "gpu_triton"], indirect=True),
]


@pytest.fixture(autouse=True)
def _as_users_run(backend):
    torch._C._set_deterministic_algorithms(False)  # it adds a fill to each allocation


def head_step(backend):
    head = AugmentedMarginHead(128, [30, 5] * 500, backend=backend.name).cuda()
    embeddings = torch.randn(32, 128, device="cuda", requires_grad=True)
    labels, progress = torch.arange(32, device="cuda"), torch.tensor(0.5, device="cuda")

    def step(progress=progress):
        loss = head(embeddings, labels, progress)
        return loss.detach(), *torch.autograd.grad(loss, (embeddings, head.weight))

    return head, step


@pytest.mark.parametrize("function", [losses, margin_logits])
def test_the_papers_size(backend, function):
    case = random_case(64, 60, 10_575, 512)
    exact = answer(function, case.to(torch.float64), "reference", "cuda")
    assert_close(answer(function, case, backend.name, "cuda"), exact)


def test_the_host_never_waits(backend):
    _, step = head_step(backend)
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(), step(0.7)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.isfinite().all() for result in results for each in result)


def test_a_graph_replays_with_fresh_draws(backend):
    head, step = head_step(backend)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    start, replays = {k: v.clone() for k, v in head.state_dict().items()}, []
    for _ in range(3):
        graph.replay()
        replays.append([each.clone() for each in captured])
    assert len({replay[0].item() for replay in replays}) == 3
    head.load_state_dict(start)
    for replay in replays:
        assert_close(replay, step(), 1e-5)


def test_at_most_12_launches(backend):
    case = random_case(64, 60, 10_575, 512, share=1).to("cuda")
    inputs = case.embeddings.requires_grad_(), case.weight.requires_grad_()
    noise, upstream = Gaussian(torch.eye(512).cuda(), 60, 1e-3), torch.ones(()).cuda()

    def step():
        loss = margin_loss(*inputs, case.labels, noise, backend=backend.name)
        torch.autograd.grad(loss, inputs, upstream)
        torch.cuda.synchronize()

    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    kernels = [name for name in names if not name.startswith("Memset")]
    assert 11 <= len(kernels) <= 12, kernels


def test_it_runs_on_the_current_stream(backend):
    case = random_case().to("cuda")
    expected = margin_loss(case.embeddings, case.weight, case.labels, backend=backend.name).item()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(case.embeddings)
        torch.cuda._sleep(10**8)  # a kernel on any other stream would see the zeros
        late.copy_(case.embeddings)
        assert margin_loss(late, case.weight, case.labels, backend=backend.name).item() == expected


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_card_that_is_not_the_current_one(backend):
    case = random_case()
    assert_close(answer(losses, case, backend.name, "cuda:1"), answer(losses, case, "reference"))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("half", [False, True])
def test_every_run_gives_the_same_bits(backend, half):
    case = random_case(256, 60, 5000, 512)
    case.labels %= 10
    torch.use_deterministic_algorithms(True, warn_only=True)
    with torch.autocast("cuda", enabled=half):
        first, *rest = (answer(losses, case, backend.name, "cuda") for _ in range(4))
    assert all(all(map(torch.equal, first, other)) for other in rest)


def test_compiled(backend):
    torch.compiler.reset()
    case, compiled = random_case(), torch.compile(losses, fullgraph=True)
    assert_close(answer(compiled, case, backend.name, "cuda"), answer(losses, case, "reference"))


def test_products_past_2_to_the_31(backend):
    """Only the last rows have a gradient, so the answer is that of those rows alone."""
    if torch.cuda.mem_get_info()[0] < 25 * 2**30:
        pytest.skip("needs 25 GiB free")
    case = random_case(2200, 2, 1_000_000, 16, share=1).to("cuda")
    inputs = case.embeddings.requires_grad_(), case.weight.requires_grad_()
    ours = losses(*inputs, case.labels, case.noise, backend=backend.name)[-2:]
    exact = losses(inputs[0][-2:], inputs[1], case.labels[-2:], case.noise, backend="reference")
    assert_close(*([x.detach(), *torch.autograd.grad(x.sum(), inputs)] for x in (ours, exact)))
    del ours, exact
    torch.cuda.empty_cache()
