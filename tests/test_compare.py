"""The comparison that the other tests rely on notices each kind of difference."""

import pytest
import torch

from tests.compare import assert_bounds_error, assert_same, observe

pytestmark = pytest.mark.quick


def gapped_input():
    return (torch.arange(24.0).view(4, 6)[:, ::2],)


def write_between_elements(x):
    x.as_strided((1,), (1,), 1).zero_()
    return x + 0


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (lambda x: x + 1, "out0: .*not close"),
        (lambda x: x.double(), "out0: .*dtype"),
        (lambda x: x.t().contiguous().t(), "out0: strides"),
        (lambda x: (x + 0, x + 0), "saw"),
        (lambda x: (x + 0, x.neg_())[0], "in0"),
        (write_between_elements, "storage0"),
    ],
)
def test_notices_a_difference(wrong, complaint):
    with pytest.raises(AssertionError, match=complaint):
        assert_same(observe(wrong, gapped_input()), observe(lambda x: x + 0, gapped_input()))


def test_notices_shared_storage():
    with pytest.raises(AssertionError, match="storage sharing"):
        assert_same(observe(lambda x: x, (torch.ones(3),)), observe(torch.clone, (torch.ones(3),)))


def test_notices_a_wrong_gradient():
    x = torch.zeros(3, requires_grad=True)
    with pytest.raises(AssertionError, match="grad0"):
        assert_same(observe(lambda x: (2 * x).sum(), (x,)), observe(torch.sum, (x,)))


def test_exact_allows_no_tolerance():
    got, want = observe(lambda x: x + 2.0**-23, (torch.ones(3),)), observe(torch.clone, (torch.ones(3),))
    assert_same(got, want)
    with pytest.raises(AssertionError, match="out0"):
        assert_same(got, want, exact=True)


def test_notices_a_missing_bounds_error():
    with pytest.raises(AssertionError, match="no bounds error"):
        assert_bounds_error(lambda x: x[2], (torch.ones(3),))
