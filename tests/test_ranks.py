"""`train.py` on several ranks, with gloo."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from builds import ROOT
from cases import assert_close
from test_resume import assert_same_run, flags

from angaug.cli import main
from angaug.models.loading import load_checkpoint
from angaug.training import loop, ranks
from angaug.training.build import build_run
from angaug.training.config import make_config
from angaug.training.step import train_step

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def in_ranks(count, work, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(_as_rank, (count, port, work, arguments), nprocs=count)


def _as_rank(rank, count, port, work, arguments):
    place = {"RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ |= {key: str(value) for key, value in place.items()}
    torch.set_num_threads(1)
    work(rank, *arguments)


def _one_step(drawn, method):
    """With no batch statistics and no image augmentation, which differ with the ranks."""
    settings = {"recipe": "cpu", "batch_size": 7, "optimizer": "sgd", "device": "cpu"}
    run = build_run(make_config({"data": drawn / "train", "method": method} | settings))
    centres = torch.randn(9, 128, generator=torch.Generator().manual_seed(0))
    run.head.weight.data.copy_(centres[run.head.first_class :][: len(run.head.weight)])
    if method == "angaug":
        run.head.seed.fill_(1)
        run.head.covariance.copy_(torch.eye(128))
    run.backbone.eval()
    run.augment = lambda images, generator: images
    result = train_step(run, next(run.batches()))
    return [result, run.optimizers[0].state[run.backbone.fc.weight]["momentum_buffer"]]


def _steps_and_stops(rank, drawn, tmp_path):
    with pytest.MonkeyPatch.context() as patch, ranks.joined("cpu"):
        patch.delenv("WORLD_SIZE")  # so that the runs below share this group
        found = {method: _one_step(drawn, method) for method in ("angaug", "center", "ftl")}
        torch.save(found, tmp_path / f"{rank}.pt")

        def signalled(run, batch):
            if run.step == 6 and rank == 1:
                signal.raise_signal(signal.SIGTERM)
            if run.step == 2 and rank == 1:  # none of its images is readable
                batch = batch._replace(pixels=batch.pixels[:0], indices=batch.indices[:0])
            if run.step == 3 and rank == 1:
                with run.head.weight.register_hook(lambda gradient: gradient * torch.nan):
                    return train_step(run, batch)
            return train_step(run, batch)

        patch.setattr(loop, "train_step", signalled)
        more = "--sample-rate", 0.8, "--accumulate", 2
        assert main(flags(drawn, tmp_path / "broken", *more)) == 130
        if rank == 0:
            shutil.copytree(tmp_path / "broken", tmp_path / "stopped")
        dist.barrier()
        assert main(flags(drawn, tmp_path / "broken", *more)) == 0
        patch.setattr(signal, "raise_signal", lambda number: None)
        assert main(flags(drawn, tmp_path / "whole", *more)) == 0
        stages = "--method", "ftl", "--ftl-pretrain", 0.2, "--init", tmp_path / "whole"
        assert main(flags(drawn, tmp_path / "ftl", *stages, steps=5)) == 0


def _resume_and_stop_at_once(rank, drawn, out):
    loop._take_steps = lambda run, folder, *_: (
        loop.checkpoint.save_checkpoint(run, folder),
        sys.exit(),
    )
    main(flags(drawn, out, "--sample-rate", 0.8))


def test_two_ranks_step_as_one_does_and_resume_on_any_number(command, drawn, tmp_path):
    in_ranks(2, _steps_and_stops, drawn, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for method, found in first.items():
        assert_close(found, _one_step(drawn, method), 1e-4)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert json.loads((tmp_path / "whole/summary.json").read_text())["skipped_steps"] == 1

    moved = shutil.copytree(tmp_path / "stopped", tmp_path / "moved")
    in_ranks(3, _resume_and_stop_at_once, drawn, moved)
    before, after = load_checkpoint(tmp_path / "stopped"), load_checkpoint(moved)
    assert (before["config"]["accumulate"], after["config"]["accumulate"]) == (2, 1)
    parts = [[each["head"], each["optimizers"][0]["state"]] for each in (before, after)]
    torch.testing.assert_close(*parts, rtol=0, atol=0)
    assert "going on from step 7" in command(*flags(drawn, moved, "--sample-rate", 0.8))


@pytest.fixture
def two_hosts():
    """Network namespaces of this test's own, joined by a virtual cable."""
    names = [f"angaug{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    commands = [
        f"netns add {names[1]}",
        f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}",
    ]
    for host, name in enumerate(names, 1):
        commands += [f"-n {name} addr add 10.77.0.{host}/24 dev cable"]
        commands += [f"-n {name} link set {link} up" for link in ("lo", "cable")]
    try:
        for each in commands:
            subprocess.run(["ip", *each.split()], check=True)
        yield names
    finally:
        for name in names:
            for pid in subprocess.run(["ip", "netns", "pids", name], **PIPES).stdout.split():
                subprocess.run(["kill", "-9", pid], **PIPES)
            subprocess.run(["ip", "netns", "delete", name])


def test_across_two_hosts_where_one_rank_dies(drawn, tmp_path, two_hosts):
    """The hosts share no folder: `--out` is relative, and each has its own working folder."""

    def start(host):
        (tmp_path / str(host)).mkdir(exist_ok=True)
        launch = f"--nnodes 2 --node-rank {host} --master-addr 10.77.0.1 --master-port 29500"
        line = [
            "ip",
            "netns",
            "exec",
            two_hosts[host],
            sys.executable,
            "-m",
            "torch.distributed.run",
        ]
        line += [*launch.split(), ROOT / "train.py", *flags(drawn, "run", steps=40)[1:]]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
        return subprocess.Popen(line, cwd=tmp_path / str(host), env=environment, **PIPES)

    launchers = [start(0), start(1)]
    assert any(line.startswith("epoch") or "epoch " in line for line in launchers[0].stdout)
    subprocess.run(["pkill", "-9", "-P", str(launchers[1].pid)], check=True)
    shown = [each.communicate(timeout=120)[0] for each in launchers]
    assert "error: rank 0 stops, as another rank did" in shown[0]

    shown = [each.communicate(timeout=40)[0] for each in [start(0), start(1)]]
    assert "2 ranks with the classes sharded" in shown[0] and "going on from step" in shown[0]
    assert "Done in" in shown[0] and not list((tmp_path / "1").iterdir())


def test_several_cards_get_the_torchrun_line(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(sys, "argv", ["train.py", "--data", "my faces; rm"])
    ranks.suggest_torchrun("cuda:1", torch.device("cuda:1"))
    ranks.suggest_torchrun("auto", torch.device("cuda:0"))
    line = "  torchrun --nproc-per-node 4 train.py --data 'my faces; rm'"
    assert capsys.readouterr().out.splitlines()[1:] == [line]
