"""The benchmarks' survey: workers are reused, one is timed while the others are paused, and a fault costs one row."""

import json
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch

from benchmarks import __main__ as race
from benchmarks import report, survey
from benchmarks.backends import CompileSettings
from benchmarks.race import Trial
from benchmarks.results import Results
from benchmarks.timing import DEVICE, ON_GPU, device_falls_quiet
from benchmarks.workers import start_fork_server, usable_context
from benchmarks.workload import Setup
from tests.test_benchmarks import MACHINE, run_command, sample_results

SHORT_PATIENCE_S = 3


class Actor(survey.Bench):
    """Compiles nothing. A trial labelled ACT_in_STAGE does that act there; `trial.cache` is a folder for signs."""

    def play(self, stage):
        act, _, where = self.trial.label.partition("_in_")
        return (getattr(self, act)(Path(self.trial.cache)) if where == stage else None) or {}

    def prepare(self, trial):
        self.trial = trial
        return self.play("prepare") | {"pid": os.getpid()}

    def await_quiet(self):
        return {"quiet": not Path(self.trial.cache, "spinning").exists()}

    def time(self):
        return self.play("time") | {"timed_at": time.monotonic()}

    def finish(self):
        return self.play("finish")

    def crash(self, signs):
        os.kill(os.getpid(), signal.SIGKILL)

    def hang(self, signs):
        time.sleep(600)

    def throw(self, signs):
        raise RuntimeError("an illegal memory access")

    def dawdle(self, signs):
        (signs / "started").touch()
        for _ in range(50):  # one long sleep would run on through a pause
            time.sleep(0.01)

    def tick(self, signs):
        while not (signs / "watched").exists():
            with open(signs / "ticks", "a") as ticks:
                ticks.write(".")
            time.sleep(0.005)

    def watch(self, signs):
        time.sleep(0.2)
        before = (signs / "ticks").read_text()
        time.sleep(0.2)
        after = (signs / "ticks").read_text()
        (signs / "watched").touch()
        return {"ticks": len(after) - len(before)}

    def spin(self, signs):
        """Like a long kernel, which a pause does not stop."""
        (signs / "spinning").touch()
        time.sleep(1)
        return {"spun_until": time.monotonic()}

    def run_out(self, signs):
        if not (signs / "tried").exists():
            (signs / "tried").touch()
            self.overflow(signs)

    def overflow(self, signs):
        raise torch.OutOfMemoryError("CUDA out of memory")


class LateActor(Actor):
    """Its trials are ready only once a neighbour has left a sign."""

    def prepare(self, trial):
        fields = super().prepare(trial)
        while not any(Path(trial.cache).iterdir()):
            time.sleep(0.01)
        return fields


class GraphCounter(survey.Bench):
    def finish(self):
        graphs = torch._dynamo.eval_frame._debug_get_cache_entry_list(self.trial.work.fn.__code__)
        super().finish()
        return {"graphs": len(graphs), "pid": os.getpid()}


class Spoiling(CompileSettings):
    def compile(self, fn, backend):
        return lambda *args: fn(*args) * 1.5


def make_trial(folder, label, backend="eager", name="bias_gelu", seed=0, settings=CompileSettings):
    return Trial(name, backend, Setup(DEVICE, small=True, seed=seed), settings(), str(folder), label)


@pytest.fixture(scope="module")
def context():
    """A fork server that has finished its imports, which would otherwise use up a short patience."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        return usable_context(start_fork_server([__name__]))


@pytest.fixture
def run(context, monkeypatch, tmp_path):
    """Survey trials, or labels for an Actor, and give the rows by label."""

    def run(*trials, bench=Actor, jobs=2, patience_s=120):
        monkeypatch.setattr(survey, "Bench", bench)
        trials = [make_trial(tmp_path, trial) if isinstance(trial, str) else trial for trial in trials]
        others = set(multiprocessing.active_children())
        rows = list(survey.run_survey(context, trials, jobs, patience_s))
        assert set(multiprocessing.active_children()) <= others
        assert sorted(row["workload"] for row in rows) == sorted(trial.label for trial in trials)
        return {row["workload"]: row for row in rows}

    return run


def reasons(rows):
    return {label: report.reason(row) for label, row in rows.items() if "failed" in row}


def test_workers_are_reused(run):
    rows = run(*"abcdef")
    assert not reasons(rows)
    assert len({row["pid"] for row in rows.values()}) == 2


@pytest.mark.parametrize("stage", ["prepare", "time", "finish"])
@pytest.mark.parametrize(
    ("act", "reason"), [("crash", "the process died"), ("throw", "RuntimeError: an illegal memory access")]
)
def test_a_crash_costs_one_row(run, act, reason, stage):
    assert reasons(run("a", f"{act}_in_{stage}", *"bcd")) == {f"{act}_in_{stage}": reason}


def test_a_worker_that_failed_is_replaced(run):
    rows = run("a", "throw_in_time", "b", jobs=1)
    assert rows["a"]["pid"] == rows["throw_in_time"]["pid"] != rows["b"]["pid"]


def test_a_hang_costs_one_row_and_holds_up_no_other(run):
    rows = run("hang_in_prepare", *"abc", patience_s=SHORT_PATIENCE_S)
    assert reasons(rows) == {"hang_in_prepare": "out of time"}
    assert list(rows) == [*"abc", "hang_in_prepare"]


def test_a_hang_while_timing_does_not_use_up_the_patience_of_those_paused(run):
    rows = run("dawdle_in_prepare", "hang_in_time", "a", bench=LateActor, patience_s=SHORT_PATIENCE_S)
    assert reasons(rows) == {"hang_in_time": "out of time"}


def test_neighbours_are_paused_while_one_is_timed(run):
    rows = run("tick_in_prepare", "watch_in_time", bench=LateActor)
    assert not reasons(rows)
    assert rows["watch_in_time"]["ticks"] == 0


def test_timing_waits_for_a_neighbour_that_keeps_the_device_busy(run):
    rows = run("spin_in_prepare", "a", bench=LateActor)
    assert rows["a"]["timed_at"] > rows["spin_in_prepare"]["spun_until"]


def test_a_trial_that_is_out_of_memory_gets_one_more_try_at_the_end(run):
    rows = run("run_out_in_prepare", "overflow_in_prepare", *"ab")
    assert reasons(rows) == {"overflow_in_prepare": "torch.OutOfMemoryError: CUDA out of memory"}
    assert set(list(rows)[:2]) == {"a", "b"}


def test_a_workloads_rows_come_together_and_in_order(monkeypatch, tmp_path):
    trials = [make_trial(tmp_path, label, backend) for label in "ab" for backend in ("eager", "fusegen")]
    monkeypatch.setattr(survey, "run_with_retries", lambda *_: [trials[i].new_row() for i in (1, 3, 2, 0)])
    assert list(survey.run_survey(None, trials, 2, 1)) == [trials[i].new_row() for i in (2, 3, 0, 1)]


def test_a_wrong_result_fails_its_row(run, tmp_path):
    rows = run(make_trial(tmp_path, "wrong", "fusegen", settings=Spoiling), "right", bench=survey.Bench)
    assert reasons(rows) == {"wrong": "benchmarks.checking.WrongResult: 0.5 from eager"}


def test_each_draw_is_compiled_afresh_and_has_only_the_figures_that_hold(run, tmp_path):
    trials = [make_trial(tmp_path, f"draw {seed}", "aot_eager", "permute_1", seed) for seed in (1, 2)]
    first, second = run(*trials, bench=GraphCounter, jobs=1).values()
    assert first["pid"] == second["pid"]
    for row in (first, second):
        assert row["graphs"] == 1
        assert row["error"] < 0.01
        assert not {"first_s", "wall_us", "reserved_mb"} & set(row)
        assert all((figure in row) == ON_GPU for figure in ("gpu_us", "launches", "peak_mb"))


def test_the_device_is_quiet_only_once_launches_stop_being_held_up():
    delays = [0.002, 0, 0, 0] * 5
    assert device_falls_quiet(lambda: delays and time.sleep(delays.pop()))
    assert not delays
    assert not device_falls_quiet(lambda: time.sleep(0.002), patience_s=0.05)


def test_a_saved_survey_compares_kernel_times(tmp_path, capsys):
    rows = [{key: value for key, value in row.items() if key != "wall_us"} for row in sample_results("race").rows]
    Results("race", MACHINE, {"survey": True}, rows).save(tmp_path / "survey.json")
    assert race.main(["--load", str(tmp_path / "survey.json")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "kernel time" in lines[1]
    assert lines[4].split() == ["a", "fusegen", "-", "10.0", "2.00", "100%", "1", "-", "-", "-"]
    assert lines[-1].split() == ["sums", "fusegen", "2/3", "-", "4.00", "-", "-", "50%", "25%", "-"]


def test_a_file_that_does_not_mention_surveys_holds_a_race(tmp_path):
    saved = {"format": 1, "kind": "race", "machine": MACHINE, "settings": {"jobs": 12, "seed": 0}, "rows": []}
    (tmp_path / "race.json").write_text(json.dumps(saved))
    assert report.speed_figure(Results.load(tmp_path / "race.json", "race")) == "wall_us"


@pytest.mark.slow
def test_the_command_surveys_several_seeds(pytestconfig, tmp_path):
    flags = ["--survey", "--small", "--only", "scan_1", "--seed", "1-3", "--backends", "aot_eager", "--jobs", 2]
    done = run_command(pytestconfig, "benchmarks", *flags, "--json", tmp_path / "survey.json")
    assert done.returncode == 0, done.stderr
    results = Results.load(tmp_path / "survey.json", "race")
    assert sorted(row["workload"] for row in results.rows) == ["scan_1@1", "scan_1@2", "scan_1@3"]
    assert results.is_survey
    assert results.settings["seed"] == [1, 2, 3]
