"""The head whose classes are sharded and sampled, against the plain one."""

import copy

import pytest
import torch
import torch.distributed as dist
from cases import assert_close

from angaug import AugmentedMarginHead, Margin, ShardedMarginHead
from angaug.heads.sampling import sample_classes

COUNTS = [30] * 8 + [2] * 62  # shards of 24, 23 and 23; the first has every normal identity
# Each rank's labels: one has no normal row, one no row at all, and the last shard no label.
BATCHES = [[[0, 3, 30], [40, 41], []], [[69], [69, 23, 24], [1, 47]], [[], [], []]]


def _agrees_with_one_process(rank, margin, backend, **options):
    torch.manual_seed(rank)
    head = ShardedMarginHead(16, COUNTS, margin, 5, backend=backend, **options)
    whole = [head.whole_state_dict()]
    dist.broadcast_object_list(whole)
    single = AugmentedMarginHead(16, COUNTS, margin, 5, backend="reference", **options)
    single.load_state_dict(whole[0])
    assert len(single.weight.unique(dim=0)) == 70
    own = slice(head.first_class, head.first_class + len(head.weight))
    for at, batch in enumerate(BATCHES):
        labels = [torch.tensor(each, dtype=torch.int64) for each in batch]
        torch.manual_seed(at)
        rows = [torch.randn(len(each), 16, requires_grad=True) for each in batch]
        upstream = torch.randn(sum(map(len, batch)))
        losses = head(rows[rank], labels[rank], 0.5, reduction="none")
        exact = single(torch.cat(rows), torch.cat(labels), 0.5, reduction="none")
        ours = torch.autograd.grad(losses, [rows[rank], head.weight], upstream)
        theirs = torch.autograd.grad(exact, [rows[rank], single.weight], upstream)
        torch.testing.assert_close(losses, exact, rtol=1e-5, atol=0)
        torch.testing.assert_close(head.covariance, single.covariance)
        for found, wanted in [(ours[0] / 3, theirs[0]), (ours[1], theirs[1][own])]:
            assert (found - wanted).norm() <= 1e-5 * wanted.norm()


def _guards(rank):
    head = ShardedMarginHead(16, COUNTS, sample_rate=0.25)
    with pytest.raises(ValueError, match="got 70"):  # on every rank, so that none waits
        head(torch.randn(1, 16), torch.tensor([70 if rank == 1 else 0]), 0.5)
    head(torch.randn(1, 16), torch.tensor([rank]), 0.5).backward()
    assert head.weight.grad.any(1).sum() == len(head.weight) // 4
    head.load_state_dict(whole := AugmentedMarginHead(16, COUNTS).state_dict())
    assert torch.equal(head.weight[0], whole["weight"][[0, 24, 47][rank]])
    head.shard[0] += 1  # as DDP's broadcast, or another rank's state, would
    with pytest.raises(RuntimeError, match="outside DistributedDataParallel"):
        head(torch.randn(1, 16), torch.tensor([0]), 0.5)


def _rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    for backend in ("cpu", "torch"):
        _agrees_with_one_process(rank, Margin(), backend)
    _agrees_with_one_process(rank, Margin(scale=100.0, m1=1.2), "cpu")
    _agrees_with_one_process(rank, Margin(), "cpu", covariance_of="shrink")
    _guards(rank)
    dist.destroy_process_group()


def test_three_ranks_equal_one_process(tmp_path):
    torch.multiprocessing.spawn(_rank, (tmp_path,), nprocs=3)


def test_one_shard_equals_the_plain_head(backend):
    plain = AugmentedMarginHead(16, COUNTS, count=5, backend=backend.name).to(backend.device)
    sharded = ShardedMarginHead(16, COUNTS, count=5, backend=backend.name).to(backend.device)
    sharded.load_state_dict(plain.state_dict())
    rows = torch.randn(4, 16, device=backend.device, requires_grad=True)
    labels, results = torch.tensor([0, 9, 9, 69], device=backend.device), []
    for head in (sharded, plain):
        loss = head(rows, labels, 0.5)
        results.append([loss.detach(), *torch.autograd.grad(loss, [rows, head.weight])])
    assert_close(*results, 1e-5)


def test_sampling_keeps_the_batchs_classes_and_is_uniform_over_the_rest():
    labels, times = torch.tensor([7, -3, 2, 7, 20]), torch.zeros(20)
    for seed in range(600):
        chosen, places = sample_classes(labels, 20, 0.25, seed)
        assert len(chosen.unique()) == 5 and places[[1, 4]].tolist() == [-1, -1]
        assert chosen[places[[0, 2, 3]]].tolist() == [7, 2, 7]
        times[chosen] += 1
    others = times[times < 600]
    assert len(others) == 18 and 70 < others.min() <= others.max() < 130
    assert sample_classes(labels, 20, 0.01, 0)[0].tolist() == [2, 7]


def test_a_sampled_loss_is_the_loss_over_the_chosen_classes():
    head, rows = ShardedMarginHead(16, COUNTS, count=0, sample_rate=0.2), torch.randn(3, 16)
    loss = head(rows, labels := torch.tensor([5, 60, 33]), 0.5)
    loss.backward()
    chosen = head.weight.grad.any(1).nonzero()[:, 0]
    plain = AugmentedMarginHead(16, [1] * 14, count=0)
    plain.weight.data = head.weight.data[chosen]
    torch.testing.assert_close(loss, plain(rows, torch.searchsorted(chosen, labels), 0.5))
    assert head.eval()(rows, labels) > loss  # every class counts


@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, weight_decay=0.1),
        lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1, fused=True),
    ],
    ids=["sgd", "adamw"],
)
def test_only_sampled_rows_and_their_state_change(make, batches):
    dense = ShardedMarginHead(16, COUNTS, Margin(scale=4.0), sample_rate=0.2)
    sparse = copy.deepcopy(dense)
    optimizers = make(dense.parameters()), make(sparse.parameters())
    sparse.update_sampled_rows_only(optimizers[1])
    for _ in range(4):
        rows, labels, results = torch.randn(3, 16), torch.randint(70, (3,)), []
        before = copy.deepcopy([sparse.weight.data, optimizers[1].state[sparse.weight]])
        for head, optimizer in zip((dense, sparse), optimizers, strict=True):
            optimizer.zero_grad()
            sum(head(rows, labels, 0.5) for _ in range(batches)).backward()
            optimizer.step()
            results.append({"weight": head.weight.data} | optimizer.state[head.weight])
        idle = ~dense.weight.grad.any(1)
        for key in results[0].keys() - {"step"}:  # put back what the dense step did to the rest
            old = before[0] if key == "weight" else before[1].get(key, 0 * before[0])
            results[0][key][idle] = old[idle]
        assert idle.sum() >= 42 and not torch.equal(sparse.weight, before[0])
        torch.testing.assert_close(*results)
