from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def flex_gradients_on_the_cpu():
    """PyTorch refuses them before any backend is asked."""
    with mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None):
        yield
