"""PyTorch's OpInfo entries, loaded so that a process can still fork and then use a GPU."""

import functools
import importlib.util
import sys
import types
import unittest
from unittest import mock

import torch
import torch._dynamo

FOREACH_LISTS = [f"foreach_{kind}_op_db" for kind in ("unary", "binary", "pointwise", "reduce", "other")]


def _import_database():
    if "expecttest" not in sys.modules and importlib.util.find_spec("expecttest") is None:
        # The database only derives a test class from it.
        sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase, ACCEPT=False)
    # Importing would otherwise start CUDA, and freeze the flags in torch.backends for every later test.
    with (
        mock.patch.object(torch.cuda, "is_available", lambda: False),
        mock.patch.object(torch.backends, "disable_global_flags", lambda: None),
    ):
        from torch.testing._internal import common_methods_invocations as database
    # Dynamo cannot trace the seeding that wraps random ops. The runner seeds before each call instead.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return database


@functools.cache
def entries():
    """Every OpInfo, by its full name."""
    database = _import_database()
    infos = [info for name in ("op_db", *FOREACH_LISTS) for info in getattr(database, name)]
    return {info.full_name: info for info in infos}


def is_foreach(name):
    return name.startswith("_foreach_")


def supports(info, dtype, device):
    # With the GPU hidden, the lists for CUDA lack what depends on its generation. Eager has the last word.
    return dtype in info.supported_dtypes("cpu") or dtype in info.supported_dtypes(device)
