import pytest

from tests.fuzz.check import describe, failure, shrink
from tests.fuzz.programs import generate


@pytest.mark.parametrize("seed", range(40))
def test_random_program_matches_eager(seed, device):
    program = generate(seed)
    assert not failure(program, device), describe(shrink(program, device), device)
