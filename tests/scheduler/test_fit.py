"""The cost model's rates follow from the timings in the repository."""

import shutil

import numpy as np
import pytest

from benchmarks.fit import fitting
from benchmarks.fit.__main__ import main
from benchmarks.fit.records import DATA, add_timings, case_lines, decoded, encoded, save_case_lines, timings_of
from fusegen.scheduler.cost.model import RATES


@pytest.fixture(scope="module")
def samples():
    return fitting.samples_in(DATA)


def test_a_saved_nest_is_read_back_as_it_was():
    lines = case_lines(DATA)[::25]
    assert lines and [encoded(decoded(line)) for line in lines] == lines


def test_timings_are_read_back_as_they_were(tmp_path):
    known = timings_of(DATA, "H200")
    add_timings(tmp_path, "H200", [timing for timings in known.values() for timing in timings])
    assert timings_of(tmp_path, "H200") == known


@pytest.mark.parametrize("card", [path.stem for path in DATA.glob("*.csv")])
def test_the_rates_in_use_predict_the_programs_that_were_left_out(samples, card):
    off, behind = fitting.errors(samples[card], RATES, samples[card].is_held_out)
    assert len(off) > 100 and np.median(off) < 0.15 and np.median(behind) < 0.03 and behind.mean() < 0.08


def test_every_rate_belongs_to_an_event_that_was_timed(samples):
    events = {name for phase in samples["H200"].usage.events for name, counts in phase.items() if counts.any()}
    assert {event for resource, own in RATES.items() if resource != "shape" for event in own} <= events


def test_the_command_fits_with_no_gpu(tmp_path, capsys):
    save_case_lines(tmp_path, case_lines(DATA)[::12])
    shutil.copy(DATA / "H200.csv", tmp_path)
    main(["--data", str(tmp_path)])
    assert "| H200 | reductions and scans |" in capsys.readouterr().out
