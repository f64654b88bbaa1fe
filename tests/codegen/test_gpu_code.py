"""What an H100 and an MI300 would get: passes over memory, vector width and spills. No GPU is needed."""

import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fusegen.debug.dump.assembly import resources
from fusegen.scheduler.kernels.tiles import vector_limit
from tests.gpu_code import memory_accesses, plan


def empty(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, requires_grad=grad)


def rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat((-b, a), -1) * sin


def dropout_norm(x, skip, w):
    return F.layer_norm(F.dropout(x, 0.1) + skip, w.shape, w, w)


# name: function, arguments, and how many times the first argument's bytes must cross the memory bus
CASES = {
    "bias and gelu": (lambda x, b: F.gelu(x + b), lambda: (empty(4096, 2048), empty(2048)), 2),
    "odd flat": (lambda x: x.relu(), lambda: (empty(4_000_037),), 2),
    "rotate half": (rotate, lambda: (empty(64, 1024, 128, grad=True), empty(1024, 128), empty(1024, 128)), 4),
    "join": (lambda x: torch.cat([x[:, :512] * 2, x[:, 512:]], 1).tanh(), lambda: (empty(4096, 2048),), 2),
    "transpose": (lambda x: x.t().contiguous(), lambda: (empty(4096, 2048),), 2),
    "softmax": (lambda x: x.softmax(-1), lambda: (empty(1024, 16384),), 2),
    "odd softmax": (lambda x: x.softmax(-1), lambda: (empty(1024, 4099),), 2),
    "dropout and norm": (
        dropout_norm,
        lambda: (*(empty(32768, 1024, grad=True) for _ in "ab"), empty(1024, grad=True)),
        8,
    ),
    "cross entropy": (
        lambda x, t: F.cross_entropy(x.float(), t),
        lambda: (empty(1024, 50257, grad=True), empty(1024, dtype=torch.int64)),
        3,
    ),
    "batch norm": (
        lambda x, w: F.batch_norm(x, None, None, w, w, True).relu(),
        lambda: (empty(64, 56, 56, 128, grad=True).permute(0, 3, 1, 2), empty(128, dtype=torch.float32, grad=True)),
        8,
    ),
    "group norm": (lambda x, w: F.silu(F.group_norm(x, 8, w, w)), lambda: (empty(32, 96, 64, 64), empty(96)), 2),
    "variance": (lambda x: x.var(-1), lambda: (empty(2048, 65536),), 1),
    "long layer norm": (lambda x: F.layer_norm(x, x.shape[1:]), lambda: (empty(512, 100_000),), 2),
    "fp8": (lambda x: (x / x.abs().amax(-1, True)).to(torch.float8_e5m2), lambda: (empty(4096, 2048),), 1.5),
    "scan": (lambda x: x.cumsum(-1), lambda: (empty(1024, 8192),), 2),
    "odd table": (
        lambda x, *more: torch._foreach_mul_([x, *more], 2),
        lambda: (empty(8_000_000), *(empty(40_001 + n) for n in range(9))),
        2.1,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_h100_kernels_are_lean(name):
    fn, make_args, passes = CASES[name]
    args = make_args()
    planned = plan(fn, *args)
    assert planned.moved_bytes <= 1.05 * passes * args[0].nbytes
    binaries = planned.binaries()
    assert all(resources(binary)[1] == 0 for binary in binaries.values()), "registers spill"
    for launch, (kernel, binary) in zip(planned.launches, binaries.items(), strict=True):
        part = launch.parts[0]
        if all(buffer.label == "partial" or buffer.numel == part.nest.rows.extent for buffer in launch.reads):
            continue  # a merge of partial results is bound by latency, and spreads its few bytes over many threads
        rows, cols, warps, *_ = part.tiling
        width = 16 if rows * cols >= 8 * 32 * warps else 8  # by a thread's share of the tile
        assert memory_accesses(binary, width)[0] > 0, f"{kernel} has no {width}-byte access"


@pytest.mark.quick
@pytest.mark.parametrize("name", ["bias and gelu", "odd softmax", "dropout and norm", "group norm", "odd table"])
def test_kernels_compile_for_an_mi300(name):
    fn, make_args, _ = CASES[name]
    binaries = plan(fn, *make_args(), target="gfx942").binaries()
    assert binaries and all("s_endpgm" in binary.asm["amdgcn"] for binary in binaries.values())


def test_builds_take_turns_in_tritons_front_end(monkeypatch):
    from triton.compiler import ASTSource

    make_ir, inside, seen = ASTSource.make_ir, [], []

    def watched(source, *args):
        inside.append(source)
        time.sleep(0.2)
        seen.append(len(inside))
        inside.remove(source)
        return make_ir(source, *args)

    planned = plan(lambda x: x.softmax(-1), empty(64, 64, grad=True))
    monkeypatch.setattr(ASTSource, "make_ir", watched)
    planned.binaries()
    assert seen == [1, 1]


@pytest.mark.parametrize("fn", [lambda x: F.gelu(x + x[0]), lambda x: x.softmax(1)])
def test_a_dynamic_width_that_is_a_multiple_of_only_eight_keeps_its_vectors(fn):
    for binary in plan(fn, empty(20000, 4696), dynamic=True).binaries().values():
        wide, narrow = memory_accesses(binary, width=8)
        assert wide and not narrow


@pytest.mark.gpu
def test_a_width_may_lose_the_factor_that_it_first_had():
    compiled = torch.compile(lambda x: (x + x[0]).softmax(1), backend="fusegen", dynamic=True)
    for width in (1512, 1508, 1510, 1511, 1520, 376, 8917):
        x = torch.randn(3000, width, device="cuda")
        torch.testing.assert_close(compiled(x), (x + x[0]).softmax(1))


def test_dynamic_sizes_keep_their_vectors():
    for binary in (
        plan(lambda x, b: (x + b).softmax(-1), empty(1024, 2048), empty(2048), dynamic=True).binaries().values()
    ):
        assert memory_accesses(binary)[1] == 0


def test_four_elements_share_a_philox_call():
    planned = plan(lambda x: F.dropout(x, 0.1), empty(2**22))
    ((part,),), (binary,) = (launch.parts for launch in planned.launches), planned.binaries().values()
    per_thread = part.tiling.col_block // (32 * part.tiling.warps)
    assert (
        0 < binary.asm["ptx"].count("mul.hi.u32") + binary.asm["ptx"].count("mul.wide.u32") <= 20 * per_thread // 4 + 4
    )


def test_the_same_graph_gives_the_same_source():
    def files():
        torch._dynamo.reset()
        fn, make_args, _ = CASES["dropout and norm"]
        return [stages.generated.files for stages in plan(fn, *make_args()).graphs]

    assert files() == files()


def test_equal_layers_share_their_kernels():
    def fn(x, w):
        for _ in range(6):
            x = F.layer_norm(x @ w, w.shape[:1]).relu()
        return x

    planned = plan(fn, empty(8, 16, dtype=torch.float32), empty(16, 16, dtype=torch.float32), products="library")
    assert (len(planned.launches), len(planned.binaries())) == (6, 1)


def test_a_window_over_aligned_rows_gives_an_odd_width_with_no_trip_through_shared_memory():
    (binary,) = plan(lambda x: F.avg_pool1d(x, 8, 1, 4), empty(512, 32, 640)).binaries().values()
    assert binary.metadata["shared"] == 0


def test_a_norm_is_stored_before_a_window_of_many_taps():
    def fn(x, mean, scale, taps):
        return F.conv2d(F.batch_norm(x, mean, scale, scale, mean).relu(), taps, padding=2, groups=64)

    x = empty(64, 64, 28, 28).contiguous(memory_format=torch.channels_last)
    launches = plan(fn, x, empty(64), empty(64), empty(64, 1, 5, 5)).launches
    assert all(sum(node.op == "maximum" for node in nest.nodes) < 25 for launch in launches for nest in launch.nests)


def test_lanes_are_adjacent_where_a_mask_or_a_stride_prevents_vectors():
    def copy_into_padded(x, padded):
        padded[:, : x.shape[1]] = x

    part = plan(copy_into_padded, empty(65536, 1001), empty(65536, 1008)).launches[0].parts[0]
    assert vector_limit(replace(part, peel=None)) == 1
    resize = plan(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), empty(16, 64, 96, 96))
    (binary,) = resize.binaries().values()
    assert binary.metadata["shared"] == 0, "the gathers and the store have different layouts"


def test_a_store_at_a_dynamic_quotient_keeps_the_layout_of_its_loads():
    planned = plan(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), empty(68, 128, 96, 96), dynamic=True)
    assert [binary.metadata["shared"] for binary in planned.binaries().values()] == [0]


def test_a_permutation_of_short_axes_writes_whole_sectors():
    (launch,) = plan(lambda x: (x * 3).mT.contiguous(), empty(3_000_000, 3, 8), runs=False).launches
    assert launch.nests[0].stores[0].indices[0].is_affine
