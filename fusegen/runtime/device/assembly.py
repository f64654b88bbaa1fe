"""Inline PTX, and what takes its place on other cards and in the interpreter."""
# mypy: allow-untyped-defs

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


@tl.core.builtin
def wait_for_earlier_kernels(_semantic=None):
    """Only Hopper and later can start a kernel before those have finished."""
    options = _semantic.builder.options
    if options.backend_name == "cuda" and int(options.arch.removeprefix("sm")) >= 90:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1, _semantic=_semantic)


wait_for_earlier_kernels.otherwise = lambda: None
