"""A seeded part of the differential test, and the test's own ability to find faults."""

import pytest

from tests.fuzz.check import judge
from tests.fuzz.draw import MOTIFS, draw
from tests.fuzz.shrink import shrink
from tests.fuzz.surroundings import assert_right_in_any_surroundings
from tests.fuzz.whole_numbers import generate


def fails(program, device):
    return judge(program, device)["verdict"] == "failed"


def assert_passes(program, device):
    outcome = judge(program, device)
    assert outcome["verdict"] == "passed", f"{outcome}\n{shrink(program, lambda other: fails(other, device), 60)}"


@pytest.mark.parametrize("seed", range(40))
def test_a_program_of_whole_numbers_matches_eager(seed, device):
    assert_passes(draw(seed, device, only=["whole_numbers"]), device)


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.quick), 1, 2])
@pytest.mark.parametrize("motif", [motif.__name__ for motifs in MOTIFS.values() for motif in motifs])
def test_a_motif_matches_eager(motif, seed, device):
    assert_passes(draw(seed, device, may_be_large=device != "cpu", only=[motif]), device)


@pytest.mark.parametrize("seed", range(1000, 1016))
def test_random_surroundings_change_nothing(seed, device):
    program = generate(seed, on_cpu=device == "cpu")  # on a GPU, eager has no product of integers
    assert_right_in_any_surroundings(program, device, range(3 * seed, 3 * seed + 3))
