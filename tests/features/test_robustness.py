"""One compiled function under threads, streams, many calls and errors, and with awkward text in the program."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import Tensor, nn

import fusegen
from tests.compare import assert_matches_eager

AWKWARD = ['it\'s "quoted"', "a\nraise SystemExit\n", "'''\"\"\"\\", "\rraise SystemExit", "coding: utf-7 {x} %s é\0"]
FAILURES = []
HEARD = []


@torch.library.custom_op("features::may_fail", mutates_args=())
def may_fail(x: Tensor, label: str = "") -> Tensor:
    HEARD.append(label)
    if FAILURES:
        raise FAILURES.pop()
    return x.clone()


may_fail.register_fake(lambda x, label="": torch.empty_like(x))


def block(x, w):
    return (x.softmax(-1) @ w).relu().sum(0) + x.mean()


def test_threads(device):
    compiled = torch.compile(block, backend="fusegen", dynamic=True)
    w, ready = torch.randn(16, 16, device=device), threading.Barrier(4)
    compiled(torch.randn(5, 16, device=device), w)

    def work(number):
        ready.wait()
        for rows in range(2, 8):  # other sizes may need other builds, while the other threads run
            x = torch.randn(rows + number * 8, 16, device=device)
            torch.testing.assert_close(compiled(x, w), block(x, w))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_threads_that_all_make_the_first_call(device):
    compiled, ready = torch.compile(block, backend="fusegen"), threading.Barrier(3)
    inputs = [(torch.randn(5, 16, device=device), torch.randn(16, 16, device=device)) for _ in range(3)]

    def work(args):
        ready.wait()
        return compiled(*args)

    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(work, inputs)), [block(*args) for args in inputs])


@pytest.mark.gpu
def test_streams():
    def fn(x, parts):
        return (x * 2).sum(), (x + 1).amax(0), torch._foreach_add(parts, 1)

    def arguments(value):
        return torch.full((4096, 256), value, device="cuda"), [torch.full((n,), value).cuda() for n in range(9, 29)]

    compiled = torch.compile(fn, backend="fusegen")
    compiled(*arguments(0.0))

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            for value in (number + 1.0, number + 5.0):
                x, parts = arguments(0.0)
                torch.cuda._sleep(20_000_000)  # a kernel on any other stream would run before the fill
                x.fill_(value)
                torch._foreach_add_(parts, value)
                torch.testing.assert_close(compiled(x, parts), fn(x, parts))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def live_tensors():
    gc.collect()
    return sum(type(thing) is Tensor for thing in gc.get_objects())


def test_calls_leak_nothing(device):
    compiled = torch.compile(lambda x, w: block(x, w).sum(), backend="fusegen")
    w = torch.randn(16, 16, device=device, requires_grad=True)

    def usage_after(calls):
        for _ in range(calls):
            torch.autograd.grad(compiled(torch.randn(8, 16, device=device), w), w)
        return live_tensors(), torch.cuda.memory_allocated() if device == "cuda" else 0, len(gc.get_objects())

    calls = 10_000 if device == "cuda" else 40
    *before, objects_before = usage_after(5)
    *after, objects_after = usage_after(calls)
    assert after == before
    assert objects_after - objects_before < calls / 2


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_compiling_keeps_no_tensor_alive(trains, mode, device):
    """After a graph break the inputs are activations, which can be as large as the logits."""
    w = torch.randn(16, 16, device=device, requires_grad=trains)
    for _ in ("compiled", "found in the cache"):
        torch._dynamo.reset()
        compiled, x = torch.compile(block, backend="fusegen", mode=mode), torch.randn(8, 16, device=device)
        reference = weakref.ref(x)
        compiled(x, w).sum().backward() if trains else compiled(x, w)
        del x
        gc.collect()
        assert reference() is None


def test_a_call_keeps_no_tensor_alive(device):
    compiled = torch.compile(block, backend="fusegen")
    w = torch.randn(16, 16, device=device)
    compiled(torch.randn(8, 16, device=device), w)
    x = torch.randn(8, 16, device=device)
    references = [weakref.ref(x), weakref.ref(compiled(x, w))]
    del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_the_next_call_works_after(error, device):
    def fn(x):
        return may_fail(x.softmax(0)).sum(1)

    compiled, x = torch.compile(fn, backend="fusegen"), torch.randn(4, 8, device=device)
    for _ in range(2):  # in the first call, and in a later one
        FAILURES.append(error())
        with pytest.raises(error):
            compiled(x)
        torch.testing.assert_close(compiled(x), fn(x))


def test_the_next_call_works_after_an_interrupted_compile(device):
    compiled, args = torch.compile(block, backend="fusegen"), torch.randn(2, 7, 7, device=device).unbind()
    with mock.patch("fusegen.lowering.lower", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        compiled(*args)
    torch.testing.assert_close(compiled(*args), block(*args))


def test_the_next_call_works_after_an_interrupted_kernel():
    from triton.runtime import interpreter

    compiled = torch.compile(block, backend="fusegen", options={"cpu_target": "interpreter"})
    args = torch.randn(2, 6, 6).unbind()
    interrupt = mock.patch.object(interpreter.interpreter_builder, "set_grid_idx", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        compiled(*args)
    with ThreadPoolExecutor(1) as pool:  # a lock that was left held would stop another thread
        torch.testing.assert_close(pool.submit(compiled, *args).result(60), block(*args))


@pytest.mark.gpu
def test_the_next_call_works_after_running_out_of_memory():
    def fn(x, y):
        return x.softmax(0)[:, None] + y

    compiled = torch.compile(fn, backend="fusegen", dynamic=True)
    small = torch.randn(5, device="cuda"), torch.randn(7, device="cuda")
    compiled(*small)
    with pytest.raises(torch.OutOfMemoryError):
        compiled(torch.ones(2**20, device="cuda"), torch.ones(2**21, device="cuda"))
    torch.testing.assert_close(compiled(*small), fn(*small))


def test_string_arguments_stay_text(device, tmp_path):
    def fn(x):
        for label in AWKWARD:
            x = may_fail(x + 1, label=label)
        return x

    HEARD.clear()
    assert_matches_eager(fn, lambda: (torch.ones(3, device=device),), options={"debug_dir": tmp_path})
    assert HEARD == AWKWARD * 2


def test_names_stay_text(device):
    names = [*(name.replace("\0", "") for name in AWKWARD), "torch", "tl", "args", "call", "stream", "s0", "class", "9"]
    names += ["runtime", "range", "len", "view", "kernels", "None", "größe", "results", "size", "mask", "libdevice"]

    def fn(tensors):
        return sum(tensor.tanh() for tensor in tensors.values()).cumsum(0)

    assert_matches_eager(fn, lambda: ({name: torch.ones(3, device=device) * len(name) for name in names},))
    module = nn.ParameterDict({name: torch.randn(3, device=device) for name in names if name.isidentifier()})
    assert_matches_eager(lambda x: (x * fn(module)).sum(), lambda: (torch.ones(3, device=device),), dynamic=True)


@pytest.mark.parametrize("name", [name.replace("\0", "") for name in AWKWARD])
def test_paths_and_source_lines_stay_text(name, device, tmp_path):
    source = f"def fn(x):\n    return x.sin() + len({name!r})  # ''' \"\"\" coding: utf-7 \\\n"
    (path := tmp_path / f"{name}.py").write_text(f"\n\n{source}", encoding="utf-8")
    scope = {"__name__": __name__}
    exec(compile(path.read_text(encoding="utf-8"), str(path), "exec"), scope)
    x = torch.randn(5, device=device)
    report = fusegen.explain(scope["fn"], options={"debug_dir": tmp_path / name})(x)
    torch.testing.assert_close(report.result, scope["fn"](x))
    for dumped in (tmp_path / name).rglob("*.py"):
        assert "SystemExit" not in compile(dumped.read_bytes(), "dumped", "exec").co_names
