from unittest import mock

import pytest
import torch


def _counting(method):
    """A spy that keeps none of the graphs alive, as a mock's record of arguments would."""
    original, counter = getattr(torch.cuda.CUDAGraph, method), mock.Mock()
    with mock.patch.object(torch.cuda.CUDAGraph, method, lambda graph: (counter(), original(graph))):
        yield counter


@pytest.fixture
def replays():
    yield from _counting("replay")


@pytest.fixture
def captures():
    yield from _counting("capture_end")
