"""DDP, FSDP2 and functional collectives: gloo ranks on loopback, and NCCL on one GPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")


def run_ranks(library, count, folder, module="rank"):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", f"tests.features.{module}", library, str(folder / "store"), str(count)]
    logs = [folder / f"rank{rank}.log" for rank in range(count)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                ranks.append(
                    subprocess.Popen([*command, str(rank)], cwd=ROOT, env=environment, stdout=file, stderr=file)
                )
        deadline = time.monotonic() + 900
        # The others would wait for a rank that has failed.
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert codes == [0] * count, "\n".join(log.read_text() for log in logs)


@pytest.mark.parametrize("count", [2, 4])
def test_gloo_ranks(count, tmp_path):
    run_ranks("gloo", count, tmp_path)


def test_a_compiled_rank_works_with_one_in_eager(tmp_path):
    run_ranks("gloo", 2, tmp_path, "mixed_ranks")


@pytest.mark.gpu
def test_nccl_on_one_gpu(tmp_path):
    run_ranks("nccl", 1, tmp_path)
