import pytest

from tests.fuzz.check import describe, failure, shrink
from tests.fuzz.programs import generate
from tests.fuzz.surroundings import assert_right_in_any_surroundings


@pytest.mark.parametrize("seed", range(40))
def test_random_program_matches_eager(seed, device):
    program = generate(seed)
    assert not failure(program, device), describe(shrink(program, device), device)


@pytest.mark.parametrize("seed", range(1000, 1016))
def test_random_surroundings_change_nothing(seed, device):
    program = generate(seed, multiplies_integers=device == "cpu")  # on a GPU, eager has no product of integers
    assert_right_in_any_surroundings(program, device, range(3 * seed, 3 * seed + 3))
