"""The tables of conformance cases.

A case is ``name(device) -> (fn, make_args)``, and its docstring names the fault that it would catch. Call
``make_args()`` once per run: cloning its result would lose the offsets and aliasing that some cases depend on.

CASES        Small inputs on which eager returns normally. Those named exact_* allow no tolerance.
ERROR_CASES  Eager raises. On CUDA that is a device-side assert, which ruins the process.
LARGE_CASES  Inputs too large for Triton's interpreter.
"""

from collections.abc import Callable

CASES: dict[str, Callable] = {}
ERROR_CASES: dict[str, Callable] = {}
LARGE_CASES: dict[str, Callable] = {}


def _registrar(table):
    def register(build):
        assert build.__name__ not in table, f"two cases are named {build.__name__}"
        table[build.__name__] = build
        return build

    return register


case = _registrar(CASES)
error_case = _registrar(ERROR_CASES)
large_case = _registrar(LARGE_CASES)
