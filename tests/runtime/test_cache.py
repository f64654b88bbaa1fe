"""The disk cache gives the right result whatever state it is in."""

import errno
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from fusegen.runtime import cache

KEY = "ab" * 32


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def hits(device, **options):
    """Compile afresh, check the gradient, and say whether the cache served the graph."""
    torch._dynamo.reset()
    before = counters["aot_autograd"]["autograd_cache_hit"]
    x = torch.randn(4, 9, device=device, requires_grad=True)
    bypasses = counters["aot_autograd"]["autograd_cache_bypass"]
    torch.compile(lambda x: x.sin().sum(), backend="fusegen", options=options)(x).backward()
    torch.testing.assert_close(x.grad, x.cos())
    assert counters["aot_autograd"]["autograd_cache_bypass"] == bypasses, "AOTAutograd swallowed an error"
    return counters["aot_autograd"]["autograd_cache_hit"] > before


def test_the_key_covers_the_options_and_our_source(device):
    assert [hits(device), hits(device), hits(device, foreach_tables=False)] == [False, True, False]
    with mock.patch.object(cache, "source_digest", lambda: "another version"):
        assert not hits(device)


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b.replace(b"cache 1", b"cache 0", 1)])
def test_a_damaged_or_foreign_entry_is_a_miss(damage, folder, device):
    hits(device)
    for path in folder.rglob("*.entry"):
        path.write_bytes(damage(path.read_bytes()))
    assert [hits(device), hits(device)] == [False, True]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_only_warns(code, folder, device):
    with (
        mock.patch("os.replace", side_effect=OSError(code, os.strerror(code))),
        pytest.warns(UserWarning, match="cache"),
    ):
        cache.write("graphs", KEY, b"content")
    assert not list(folder.rglob("*.*"))
    with (
        mock.patch("os.open", side_effect=OSError(code, os.strerror(code))),
        mock.patch.object(cache, "_warn_once"),
    ):
        cache.write("graphs", KEY, b"content")
    assert not hits(device)


def test_the_cache_is_private(folder):
    cache.write("kernels", KEY, b"content")
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.rglob("*")))
    (folder / "kernels").chmod(0o777)
    with pytest.warns(UserWarning, match="other users"):
        assert cache.read("kernels", KEY) is None


def test_readers_never_see_a_partial_entry():
    def churn(number):
        cache.write("kernels", KEY, bytes([number % 8]) * 100_000)
        return len(set(cache.read("kernels", KEY)))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(churn, range(200))) == {1}


RANK = """
import sys, time
from fusegen.runtime import cache
def build():
    print("built")
    time.sleep(1)
    return b"content"
print(flush=True)
sys.stdin.read()
assert cache.read_or_build("kernels", sys.argv[1], build) == b"content"
"""


def test_processes_that_miss_together_build_once(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, KEY], **pipes) for _ in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.stdin.close()
    assert sorted(rank.stdout.read() for rank in ranks) == ["", "", "built\n"]
    assert [rank.wait() for rank in ranks] == [0] * 3
    assert [path.name for path in (folder / "kernels").iterdir()] == [f"{KEY}.entry"]


def test_a_failed_build_leaves_the_way_free():
    with pytest.raises(ZeroDivisionError):
        cache.read_or_build("kernels", KEY, lambda: 1 / 0)
    assert not cache.files("kernels") and cache.read_or_build("kernels", KEY, lambda: b"content") == b"content"


def test_clear_removes_only_our_files(folder):
    cache.write("kernels", KEY, b"content")
    (folder / "kernels" / f"{KEY}.left_by_a_kill.partial").write_bytes(b"cont")
    theirs = [folder / "notes.txt", folder / "kernels" / "mine.entry"]
    for path in theirs:
        path.write_text("kept")
    assert cache.clear() == 2
    assert sorted(path for path in folder.rglob("*") if path.is_file()) == sorted(theirs)


SCRIPT = """
import torch
from torch._dynamo.utils import counters
from fusegen.runtime.triton import building
built = []
building.workers().build = built.append
x = torch.randn(8, 99, device="cuda" if torch.cuda.is_available() else "cpu")
torch.testing.assert_close(torch.compile(lambda x: x.softmax(-1), backend="fusegen")(x), x.softmax(-1))
print(counters["aot_autograd"]["autograd_cache_hit"], len(built))
"""


@pytest.mark.parametrize("count", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_a_later_process_finds_everything_in_a_copied_folder(count, folder, monkeypatch):
    first = [subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.DEVNULL) for _ in range(count)]
    assert [process.wait() for process in first] == [0] * count
    monkeypatch.setenv("FUSEGEN_CACHE_DIR", str(folder.rename(folder.with_name("copy"))))
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split() == ["1", "0"]


def test_worker_processes_build_what_this_process_would(monkeypatch):
    from fusegen.runtime.loader import load_wrapper
    from fusegen.runtime.triton import building
    from tests.gpu_code import CARDS, plan

    monkeypatch.setenv(building.NO_LINES, "0")
    (stages,) = plan(lambda x: x.sigmoid().to(torch.float8_e4m3fn), torch.empty(4096)).graphs
    ((name, _, arguments),) = stages.generated.expected
    kernel, workers = load_wrapper(stages.generated.files, {}).kernels.loaded[name], building._Workers()
    variant, card = kernel.variant(arguments), CARDS["sm_90"]
    request = kernel.function.fn.__code__.co_filename, kernel.source, name, tuple(variant), tuple(card)
    with mock.patch.object(building, "_cores", lambda: 2):
        workers.start(1)
    built, own = workers.build(request), building.compile_variant(kernel.function, variant, card)
    assert built[0] == name and len(built[1]) == len(own.asm["cubin"])
    workers.processes[0].kill()
    assert workers.build(request) is None


def test_builds_that_wait_get_workers_of_their_own(monkeypatch):
    from fusegen.runtime.triton import building

    monkeypatch.setattr(building, "_cores", lambda: 4)
    workers, request = building._Workers(), ("kernel.py", "import time; time.sleep(3)", "missing", (), ())
    workers.start(1)
    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(workers.build, [request] * 4)] == [None] * 4
    assert workers.running() == 3
    for process in workers.processes:
        process.kill()


def test_a_fork_waits_until_a_worker_has_started(monkeypatch):
    """Or the child would keep a pipe open that Popen waits for."""
    from fusegen.runtime.triton import building

    began, events = threading.Event(), []

    def slow_start(*_, **__):
        began.set()
        time.sleep(0.5)
        events.append("started")

    monkeypatch.setattr(building, "_cores", lambda: 2)
    monkeypatch.setattr(building.subprocess, "Popen", slow_start)
    threading.Thread(target=building._Workers().start, args=(1,)).start()
    began.wait()
    if not (child := os.fork()):
        os._exit(0)
    assert events == ["started"]
    os.waitpid(child, 0)


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setenv("FUSEGEN_CACHE_MB", " 1 ")
    keys = [digit * 64 for digit in "01234"]
    for age, key in enumerate(keys[:3]):
        cache.write("kernels", key, bytes(300_000))
        os.utime(folder / "kernels" / f"{key}.entry", (age, age))
    (notes := folder / "kernels" / "notes.txt").write_bytes(bytes(2**21))
    assert cache.read("kernels", keys[0])
    cache.write("libraries", keys[3], bytes(300_000))
    cache.write("libraries", keys[4], bytes(2**21))
    assert [path.stem for kind in cache.KINDS for path in cache.files(kind)] == [keys[0], keys[2], keys[3]]
    assert notes.exists()


def test_a_limit_of_zero_keeps_nothing(device, monkeypatch):
    monkeypatch.setenv("FUSEGEN_CACHE_MB", "0")
    assert [hits(device), hits(device)] == [False, False]


@pytest.mark.parametrize("text", ["2GB", "-1", "1.5"])
def test_a_bad_limit_is_named(text, device, monkeypatch):
    monkeypatch.setenv("FUSEGEN_CACHE_MB", text)
    with pytest.raises(Exception, match=f"FUSEGEN_CACHE_MB must be a whole number of megabytes, not '{text}'"):
        hits(device)


@pytest.mark.quick
def test_an_empty_entry_is_a_hit():
    """Tuning stores one where the cost model's choice stays."""
    assert cache.read("tuning", KEY) is None
    cache.write("tuning", KEY, b"")
    assert cache.read("tuning", KEY) == b""


def test_a_dynamic_plan_serves_only_sizes_like_its_examples(device):
    def is_hit(*shape):
        torch._dynamo.reset()
        before = counters["aot_autograd"]["autograd_cache_hit"]
        torch.compile(lambda x: x.sum(1), backend="fusegen", dynamic=True)(torch.ones(shape, device=device))
        return counters["aot_autograd"]["autograd_cache_hit"] > before

    shapes = [(600, 800), (680, 912), (64000, 8), (5, 7), (300, 11)]
    assert [is_hit(*shape) for shape in shapes] == [False, True, False, False, True]
