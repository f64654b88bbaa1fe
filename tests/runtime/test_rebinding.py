"""A recording follows the tensors that replace its inputs, or else is made again."""

import ctypes
import types
from unittest import mock

import pytest
import torch

from fusegen.codegen import generate
from fusegen.runtime.cuda_graphs import rebinding, replay
from fusegen.runtime.loader import load_wrapper
from fusegen.runtime.triton import driver
from tests.gpu_code import plan
from tests.runtime.helpers import replayed
from tests.runtime.simulation import simulated_gpu, unowned

gpu = pytest.mark.gpu
pytestmark = pytest.mark.filterwarnings("error:fusegen (runs a graph without|could not update)")


@pytest.fixture
def simulation():
    with simulated_gpu():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu)])
def where(request):
    if request.param == "cpu":
        request.getfixturevalue("simulation")
    return request.param


@pytest.fixture
def fresh():
    """Makes static tensors whose memory outlives them, so that no address comes twice and a stale one shows."""
    kept = []

    def make(*shape, device, skip=0):
        kept.append(memory := torch.randn(skip + torch.Size(shape).numel(), device=device))
        return static(memory.new_empty(0).set_(memory.untyped_storage()[4 * skip :]).view(shape))

    return make


def static(tensor):
    torch._dynamo.mark_static_address(tensor)
    return tensor


def state():
    """What each recording could follow, for the message of a failure."""
    sites = (site for each in replay._replayers for layer in each.layers.values() for site in layer.sites.values())
    bindings = (site.recording and site.recording.bindings for site in sites)
    facts = ("captured", "bound", "movable", "found")
    pinned = [getattr(each.call, "pinned", None) for each in replay._replayers if each.layers]
    return f"pinned: {pinned}, " + str([b and {name: getattr(b, name) for name in facts} for b in bindings])


def check(compiled, fn, *args, calls=3):
    """The results, and what becomes of the inputs."""
    copies = [arg.clone() for arg in args]
    for call in range(calls):
        got, want = (compiled(*args), args), (fn(*copies), copies)
        torch.testing.assert_close(got, want, msg=lambda text, call=call: f"Call {call}: {text}\n{state()}")
        del got


def read(x, cache):
    return (x * cache).softmax(-1) + cache.amax(0)


def test_new_caches_need_no_new_recording(where, fresh, captures, replays):
    compiled, x, rounds = replayed(read), torch.randn(8, device=where), replay.MAX_WASTED + 3
    for _ in range(rounds):
        check(compiled, read, x, fresh(4, 8, device=where), calls=2)
        assert captures.call_count == 1, state()
    assert replays.call_count == 2 * rounds - 1


def test_each_layer_follows_its_own_cache(where, fresh, captures):
    compiled, weights = replayed(read), [fresh(8, device=where) for _ in range(3)]
    for order in (1, -1, 1):
        caches = [fresh(4, 8, device=where) for _ in weights]
        for pair in [*zip(weights, caches)][::order]:
            check(compiled, read, *pair)
        assert captures.call_count == 3, state()
        del caches, pair


def test_caches_that_are_both_alive_keep_a_recording_each(where, fresh, captures):
    compiled, x = replayed(read), torch.randn(8, device=where)
    for cache in [fresh(4, 8, device=where) for _ in range(2)] * 3:
        check(compiled, read, x, cache)
    assert captures.call_count == 2, state()


def test_a_misaligned_cache_is_recorded_again(where, fresh, captures):
    compiled, x = replayed(read), torch.randn(8, device=where)
    for skip, count in [(0, 1), (1, 2), (0, 3), (4, 3)]:
        check(compiled, read, x, fresh(4, 8, device=where, skip=skip))
        assert captures.call_count == count, state()


def test_an_input_of_a_library_call_is_recorded_again(where, fresh, captures, library_products):
    def fn(x, weight, cache):
        return (x.double() @ weight).float() + cache * weight.amax().float()

    def new_weight():
        return static(fresh(16, 32, device=where).view(torch.float64).normal_())

    compiled, x, weight = replayed(fn), torch.randn(16, 16, device=where), new_weight()
    for _ in range(2):
        check(compiled, fn, x, weight, fresh(16, device=where))
    assert captures.call_count == 1, state()
    del weight
    check(compiled, fn, x, new_weight(), fresh(16, device=where))
    assert captures.call_count == 2, state()


def test_a_replaced_parameter(where, fresh, captures):
    compiled, x = replayed(read), torch.randn(8, device=where)
    weight = torch.nn.Parameter(torch.empty(0, device=where))
    with torch.no_grad():
        for _ in range(3):
            weight.data = fresh(4, 8, device=where)
            check(compiled, read, x, weight)
    assert captures.call_count == 1, state()


def test_an_output_that_views_the_cache(where, fresh, captures):
    def fn(cache):
        return cache * 2, cache[1:, 2]

    compiled = replayed(fn)
    for offset in (0, 1, 2):
        cache = static(fresh(4 + offset, 8, device=where)[offset:])
        check(compiled, fn, cache)
        assert compiled(cache)[1].data_ptr() == cache[1:, 2].data_ptr()
        del cache
    assert captures.call_count == 1, state()


def test_inputs_that_shared_a_storage_are_recorded_again(where, fresh, captures):
    def fn(keys, values):
        return keys * values

    compiled = replayed(fn)
    check(compiled, fn, *map(static, fresh(2, 8, device=where)))
    check(compiled, fn, fresh(8, device=where), fresh(8, device=where))
    assert captures.call_count == 2, state()


def test_a_plain_input_that_is_replaced_with_the_cache_is_not_copied(simulation, fresh, captures):
    compiled = replayed(read)
    for _ in range(3):
        check(compiled, read, fresh(8, device="cpu").data, fresh(4, 8, device="cpu"))
    assert captures.call_count == 1, state()


def test_a_graph_without_parameters_stays_with_its_layer(simulation, fresh, captures):
    first, second = replayed(lambda cache: cache * 2), replayed(lambda x: x + 1)
    for _ in range(3):
        check(lambda cache: second(first(cache)), lambda cache: cache * 2 + 1, fresh(8, device="cpu"))
    assert captures.call_count == 2, state()


def test_a_wrapper_that_lists_no_pinned_inputs_is_recorded_again(simulation, fresh, captures):
    compiled, x = replayed(read), torch.randn(8)
    check(compiled, read, x, fresh(4, 8, device="cpu"), calls=1)
    for replayer in (each for each in replay._replayers if each.layers):
        del replayer.call.pinned
    for count in (1, 2):
        check(compiled, read, x, fresh(4, 8, device="cpu"))
        assert captures.call_count == count


@pytest.mark.parametrize("step", ["__init__", "update"])
def test_a_refusal_by_the_driver_leads_to_a_new_recording(step, simulation, fresh, captures):
    compiled, x = replayed(read), torch.randn(8)
    check(compiled, read, x, fresh(4, 8, device="cpu"))
    refusing = mock.patch(f"tests.runtime.simulation.Node.{step}", side_effect=RuntimeError("CUDA error"))
    with refusing, pytest.warns(UserWarning, match="could not update a CUDA graph"):
        check(compiled, read, x, fresh(4, 8, device="cpu"))
    assert captures.call_count == 2


def decode(x, *cache):
    """The counters are enough for a table."""
    rows, *lengths = cache
    rows.index_copy_(0, lengths[0].view(1), x[None])
    result = (rows * x).sum(1).softmax(0)
    for length in lengths:
        length.add_(1)
    return result


def new_cache(start):
    lengths = (torch.full((), start + n, device="cuda") for n in range(9))
    return [*map(static, (torch.randn(16, 32, device="cuda"), *lengths))]


@gpu
def test_mutated_caches_with_a_table_and_replays_in_flight(captures):
    compiled, x = replayed(decode), torch.randn(32, device="cuda")
    first, second = new_cache(0), new_cache(1)
    check(compiled, decode, x, *first)
    del first
    check(compiled, decode, x, *second)
    del second
    assert any(each.call.address_columns for each in replay._replayers if each.layers)
    memories = [new_cache(start) for start in range(4)]
    got, want = [], [[tensor.clone() for tensor in memory] for memory in memories]
    torch.cuda._sleep(2 * 10**8)  # so that each update finds the replays before it still waiting
    for memory in memories:
        cache = [static(t.new_empty(0).set_(t.untyped_storage()[:], 0, t.shape, t.stride())) for t in memory]
        got.append([compiled(x, *cache).clone() for _ in range(3)])
        del cache
    expected = [[decode(x, *cache) for _ in range(3)] for cache in want]
    torch.testing.assert_close((got, memories), (expected, want), msg=lambda text: f"{text}\n{state()}")
    assert captures.call_count == 1, state()


@torch.library.custom_op("rebinding_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(lambda x: torch.empty_like(x))


@gpu
def test_every_segment_follows(fresh, captures):
    def fn(cache):
        return doubled(cache + 1) * cache

    compiled = replayed(fn)
    for _ in range(3):
        check(compiled, fn, fresh(8, device="cuda"))
        assert captures.call_count == 2, state()


@gpu
def test_attention_follows(fresh, captures):
    def fn(query, keys, values):
        return torch.nn.functional.scaled_dot_product_attention(query.half(), keys.half(), values.half())

    compiled, query = replayed(fn), torch.randn(1, 2, 1, 64, device="cuda")
    plain = torch.compile(lambda *args: fn(*args), backend="fusegen")
    for _ in range(3):
        check(compiled, plain, query, fresh(1, 2, 128, 64, device="cuda"), fresh(1, 2, 128, 64, device="cuda"))
        assert captures.call_count == 1, state()


def test_a_table_is_replaced_by_a_copy():
    """The real wrapper, launcher and table, with a driver that only notes what it is passed."""

    def count(*lengths):
        for length in lengths:
            length.add_(1)

    args, nodes = [torch.zeros((), dtype=torch.int64) for _ in range(9)], []
    (stages,) = plan(count, *map(torch.clone, args)).graphs
    call = load_wrapper(generate(stages.schedule, is_replayed=True).files, {}).call
    ((kernel, columns),) = call.address_columns.items()
    with mock.patch.object(kernel, "launch") as launch:
        call(list(args))
    _, grid, rows, owners, aligned = launch.call_args.args
    with (
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=True),
        mock.patch("fusegen.runtime.triton.launch.current_device"),
        mock.patch.object(kernel, "_load", return_value=lambda *passed: nodes.append(mock.Mock(addresses=passed[3:]))),
    ):
        kernel._make_launcher()(0, grid, rows, owners, aligned)
    bindings, before, memory = rebinding.Bindings(call, args, range(9), [None], 0), rows.clone(), torch.zeros(4).long()
    with mock.patch.object(driver, "kernel_nodes", return_value=nodes):
        for n, new in ((2, memory[0]), (0, memory[2])):
            args[n] = new
            assert bindings.can_follow(args) and bindings.follow(args)
            table, other = nodes[0].update.call_args.args[0]
            seen = before.new_empty(0).set_(unowned(table, before.nbytes)).view_as(before)
            assert seen[:, :columns].tolist() == [[arg.data_ptr()] * columns for arg in args]
            assert torch.equal(seen[:, columns:], before[:, columns:])
            assert other == owners.data_ptr() and torch.equal(rows, before)


def test_a_node_keeps_all_but_its_pointers():
    values = [ctypes.c_uint64(2**40), ctypes.c_int32(-3), ctypes.c_double(0.5), ctypes.c_uint64(64), ctypes.c_uint64()]
    arguments, seen = (ctypes.c_void_p * 5)(*map(ctypes.addressof, values)), []

    def get_nodes(graph, nodes, count):  # one of ours, a library's, and a copy
        count._obj.value = 3
        if nodes:
            nodes[:] = 1, 2, 3

    def get_type(node, kind):
        kind._obj.value = node.value == 3

    def get_parameters(node, parameters):
        parameters._obj.function, parameters._obj.arguments = 100 + node.value, arguments

    def set_parameters(executable, node, parameters):
        passed = (type(value).from_address(parameters._obj.arguments[n]).value for n, value in enumerate(values))
        seen.append((executable.value, node.value, parameters._obj.function, *passed))

    library = types.SimpleNamespace(
        cuGraphGetNodes=get_nodes,
        cuGraphNodeGetType=get_type,
        cuGraphKernelNodeGetParams_v2=get_parameters,
        cuGraphExecKernelNodeSetParams_v2=set_parameters,
    )
    known = {101: ["*fp32", "i32", "fp64"]}
    with mock.patch.multiple(driver, _driver=lambda: library, _enter_context=mock.Mock(), _parameter_types=known):
        (node,) = driver.kernel_nodes(mock.Mock(raw_cuda_graph=lambda: 10, raw_cuda_graph_exec=lambda: 2**41), 0)
        node.update([2**42])
    assert node.addresses == [2**40] == [values[0].value] and seen == [(2**41, 1, 101, 2**42, -3, 0.5, 64, 0)]
