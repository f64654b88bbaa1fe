"""Run one error case: python -m tests.conformance.error_case NAME BACKEND DEVICE"""

import os
import sys

import torch

import tests.conformance.cases  # noqa: F401
from tests.compare import assert_bounds_error
from tests.conformance.registry import ERROR_CASES


def check(name, backend, device):
    fn, make_args = ERROR_CASES[name](device)
    assert_bounds_error(torch.compile(fn, backend=backend, fullgraph=True), make_args())


if __name__ == "__main__":
    check(*sys.argv[1:])
    os._exit(0)  # After a device-side assert, an orderly shutdown of CUDA may abort.
