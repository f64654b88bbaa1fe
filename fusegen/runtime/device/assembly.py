"""Inline PTX, and what takes its place on other cards and in the interpreter."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl


def on_nvidia(ptx, otherwise, result=tl.float32):
    """A function of float32 blocks: PTX on Ampere and later, or else `otherwise`.

    `ptx` has a text for each number of elements that it takes at a time. A thread must have that many, or Triton
    pads them with garbage.
    """

    @tl.core.builtin
    def function(*args, _semantic=None, _generator=None):
        options = _semantic.builder.options
        fitting = [n for n in sorted(ptx) if n == 1 or n * 32 * options.num_warps <= args[0].numel.value]
        if options.backend_name != "cuda" or int(options.arch.removeprefix("sm")) < 80 or not fitting:
            return _generator.call_JitFunction(otherwise, list(args), {})
        pack = fitting[-1]
        results = ["=f"] * pack if result == tl.float32 else ["=r"]  # integers are packed into one word
        registers = ",".join(results + ["f"] * pack * len(args))
        return tl.inline_asm_elementwise(ptx[pack], registers, args, result, True, pack, _semantic=_semantic)

    function.otherwise = otherwise
    return function


def _is_hopper_or_later(options):
    return options.backend_name == "cuda" and int(options.arch.removeprefix("sm")) >= 90


@tl.core.builtin
def wait_for_earlier_kernels(_semantic=None):
    """Only Hopper and later can start a kernel before those have finished."""
    if _is_hopper_or_later(_semantic.builder.options):
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1, _semantic=_semantic)


wait_for_earlier_kernels.otherwise = lambda: None


_PREFETCH = """{
.reg .pred is_due;
mov.u32 $0, %tid.x;
setp.eq.u32 is_due, $0, 0;
setp.ne.and.u32 is_due, $3, 0, is_due;
@is_due cp.async.bulk.prefetch.L2.global [$1], $2;
}"""


@tl.core.builtin
def _ask_for(address, size, is_due, _semantic=None):
    if _is_hopper_or_later(_semantic.builder.options):
        tl.inline_asm_elementwise(
            _PREFETCH, "=&r,l,r,r", [address, size, is_due], tl.int32, False, 1, _semantic=_semantic
        )


_ask_for.otherwise = lambda *_: None


@triton.jit
def prefetch(pointer, program, start: tl.constexpr, share: tl.constexpr, programs: tl.constexpr):
    """Each of the first programs has the cache load its share of the bytes from `start` on. No value depends on it."""
    address = (pointer.to(tl.int64) + start + program.to(tl.int64) * share) & -16
    _ask_for(address, tl.cast(share, tl.int32), (program < programs).to(tl.int32))


_MEET = """{
.reg .pred goes_on;
mov.u32 $0, %tid.x;
setp.ne.u32 goes_on, $0, 0;
@goes_on bra met;
red.release.gpu.global.add.u32 [$1], 1;
waiting:
ld.acquire.gpu.global.u32 $0, [$1];
sub.s32 $0, $0, $2;
setp.ge.s32 goes_on, $0, 0;
@!goes_on bra waiting;
met:
}"""


@tl.core.builtin
def _meet(counter, due, _semantic=None):
    tl.inline_asm_elementwise(_MEET, "=&r,l,r", [counter, due], tl.int32, False, 1, _semantic=_semantic)


_meet.otherwise = lambda *_: None


@triton.jit
def wait_for_all(counter, arrived):
    """A barrier for the whole grid, after which each program sees what all have stored. It takes and gives the
    counter's value when the last barrier opened, which may wrap around."""
    arrived += tl.num_programs(0)
    tl.debug_barrier()
    _meet(counter.to(tl.int64), arrived)
    tl.debug_barrier()
    return arrived
