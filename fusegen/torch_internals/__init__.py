"""Every use of torch's private API, and every patch of torch. The rest of fusegen uses only public names and these.

`tests/test_torch_internals.py` fails when torch changes under this package.
"""

import functools
import warnings

import torch

CHECKED_VERSIONS = ("2.11", "2.14", "2.16")  # the releases on which the tests run


def unchecked_version() -> str | None:
    """What to tell the user, if the installed torch is not one of the checked releases."""
    if ".".join(torch.__version__.split(".")[:2]) in CHECKED_VERSIONS:
        return None
    return f"fusegen uses torch's private API, and was checked on torch {', '.join(CHECKED_VERSIONS)} only"


@functools.cache
def warn_of_unchecked_version() -> None:
    if problem := unchecked_version():
        warnings.warn(f"{problem}. This is torch {torch.__version__}.", stacklevel=2)
