"""The benchmark harness: its checks, its arithmetic, its saved results, and one small run of each command."""

import json
import subprocess
import sys

import pytest
import torch

from benchmarks import __main__ as race
from benchmarks import cli, report
from benchmarks.backends import CompileSettings
from benchmarks.checking import WrongResult, build_seeded, check_against_eager, first_calls, make_step
from benchmarks.race import Trial
from benchmarks.results import Results, ResultsError
from benchmarks.sweep import __main__ as sweep
from benchmarks.sweep.points import WIDTHS, Point, make_points
from benchmarks.workload import Setup
from benchmarks.workloads import WORKLOADS

SMALL = Setup("cpu", small=True)
MACHINE = {"device": "cuda", "name": "Some GPU", "torch": "2.11.0", "triton": "3.6.0", "copy_bytes_per_us": 1000.0}


def timed_row(workload, backend, us):
    kernels = [{"name": f"{workload}_kernel", "us": us, "launches": 1}]
    names = {"workload": workload, "group": "sums", "backend": backend, "width": 10 * us, "dtype": "bf16"}
    return names | {"wall_us": us, "gpu_us": us, "launches": 1, "floor_bytes": 10_000, "kernels": kernels}


def sample_results(kind):
    rows = [timed_row("a", "eager", 20), timed_row("a", "fusegen", 10)]
    rows += [timed_row("b", "eager", 320), timed_row("b", "fusegen", 40)]
    rows.append(timed_row("c", "fusegen", 1) | {"failed": "Traceback\nWrongResult: 0.5 from eager"})
    return Results(kind, MACHINE, {}, rows)


def run_command(config, module, *flags):
    command = [sys.executable, "-m", module, *map(str, flags)]
    return subprocess.run(command, cwd=config.rootpath, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("name", [name for name, entry in WORKLOADS.items() if not entry.imports])
def test_workloads_repeat_themselves(name, device):
    setup = Setup(device, small=True) if name == "fp8_linear" else SMALL  # torch 2.11 scales rows only on a GPU
    build = WORKLOADS[name].build
    work = build_seeded(build, setup)
    assert (work.native is not None) == WORKLOADS[name].has_native
    assert check_against_eager(first_calls(work, make_step(work, work.fn)), build, setup) == 0


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("bias_gelu", lambda fn: lambda *args: fn(*args) * 1.5),
        ("bias_gelu", lambda fn: lambda *args: fn(*args) * torch.nan),
        ("swiglu_train", lambda fn: lambda x: fn(2 * x - x.detach())),
        ("ema_gpt2", lambda fn: lambda mean, new: mean),
    ],
    ids=["value", "nan", "gradient", "state"],
)
def test_wrong_results_are_refused(name, spoil):
    build = WORKLOADS[name].build
    work = build_seeded(build, SMALL)
    with pytest.raises(WrongResult):
        check_against_eager(first_calls(work, make_step(work, spoil(work.fn))), build, SMALL)


def test_a_mode_is_checked_again_after_its_first_call():
    trial = Trial("bias_gelu", "fusegen:reduce-overhead", SMALL, CompileSettings(), cache=None)
    trial.work = build_seeded(WORKLOADS["bias_gelu"].build, SMALL)
    trial.step = step = make_step(trial.work, trial.work.fn)
    trial.check_again()
    trial.step = lambda: step() * 1.5
    with pytest.raises(WrongResult):
        trial.check_again()


def test_means_are_geometric_and_count_failures():
    line = report.summary(sample_results("race")).splitlines()[-1]
    assert line.split() == ["sums", "fusegen", "2/3", "4.00", "4.00", "-", "-", "50%", "25%", "-"]


def test_saved_results_print_as_they_ran(tmp_path, capsys):
    results, path = sample_results("race"), tmp_path / "race.json"
    results.save(path)
    assert Results.load(path, "race") == results
    assert race.main(["--load", str(path), "--kernels", "1"]) == 0
    printed = capsys.readouterr().out
    assert printed == report.table(results, kernels=1) + "\n"
    assert "a_kernel" in printed
    assert "FAILED WrongResult" in printed


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"format": 1, "ki', "cannot read"),
        ("[]", "format 1"),
        (json.dumps({"format": 0, "kind": "race"}), "format 1"),
        (json.dumps({"format": 1, "kind": "sweep"}), "not of a race"),
        (json.dumps({"format": 1, "kind": "race"}), "lacks"),
    ],
)
def test_other_files_are_refused(tmp_path, text, complaint):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ResultsError, match=complaint):
        Results.load(tmp_path / "other.json", "race")


def test_unknown_workload_is_refused_with_the_valid_ones(capsys):
    with pytest.raises(SystemExit):
        race.main(["--only", "softmax_5k"])
    assert "softmax_4k" in capsys.readouterr().err


@pytest.mark.parametrize(("text", "seeds"), [("401", [401]), ("-1", [-1]), ("7,3-5,4", [7, 3, 4, 5])])
def test_seeds_are_numbers_and_ranges(text, seeds):
    assert cli.seeds(text) == seeds


@pytest.mark.parametrize("text", ["", "5-3", "1,,2", "1-", "many"])
def test_other_seeds_are_refused(text, capsys):
    with pytest.raises(SystemExit):
        race.main(["--seed", text])
    assert "rising range" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("seeds", "draws"),
    [("3", [("bias_gelu", 3), ("scan_1", 3)]), ("3-4", [("bias_gelu", 3), ("scan_1@3", 3), ("scan_1@4", 4)])],
)
def test_only_drawn_workloads_run_for_each_seed(seeds, draws, monkeypatch, tmp_path):
    trials = []

    def plan(args, pairs):
        trials.extend(race.make_trials(args, pairs, tmp_path))
        return Results("race", MACHINE, {})

    monkeypatch.setattr(race, "run", plan)
    race.main(["--only", "bias_gelu,scan_1", "--backends", "eager,fusegen", "--seed", seeds])
    planned = [(trial.new_row()["workload"], trial.setup.seed, trial.backend) for trial in trials]
    assert planned == [(*draw, backend) for draw in draws for backend in ("eager", "fusegen")]
    assert len({trial.cache for trial in trials}) == len(trials)


def test_each_sweep_family_meets_both_dtypes_at_odd_and_even_widths():
    points = make_points(WIDTHS)
    for family in {point.family for point in points}:
        assert len({(point.dtype, point.width % 2) for point in points if point.family == family}) == 4


@pytest.mark.parametrize(("width", "passes"), [(4096, 2), (131072, 2), (131073, 3)])
def test_sweep_floor_counts_a_second_read_of_long_rows(width, passes):
    work = Point("softmax", width, "fp32").build(Setup("meta"))
    assert work.floor_bytes == passes * work.args[0].nbytes


def test_sweep_is_plotted_from_saved_results(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    sample_results("sweep").save(tmp_path / "sweep.json")
    assert sweep.main(["--load", str(tmp_path / "sweep.json"), "--plot", str(tmp_path / "sweep.png")]) == 0
    assert (tmp_path / "sweep.png").stat().st_size
    assert "slower than eager: 1" in capsys.readouterr().out


@pytest.mark.slow
def test_race_reports_a_failing_backend_beside_the_others(pytestconfig, tmp_path):
    path = tmp_path / "race.json"
    flags = ["--small", "--only", "bias_gelu", "--backends", "aot_eager,no_such_backend,eager", "--json", path]
    done = run_command(pytestconfig, "benchmarks", *flags)
    assert done.returncode == 1, done.stderr
    results = Results.load(path, "race")
    assert [row["backend"] for row in results.failures] == ["no_such_backend"]
    assert results.ratio(results.find("bias_gelu", "aot_eager"), "eager", "wall_us") > 0
    assert ("No GPU" in done.stdout) != results.on_gpu


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("sweep", ["--small", "--only", "sum_middle", "--widths", "7,64", "--jobs", "1"]),
        ("scaling", ["--only", "chain", "--chain", "8", "--no-memory"]),
    ],
)
def test_other_commands_run(pytestconfig, tmp_path, kind, flags):
    path = tmp_path / "results.json"
    done = run_command(pytestconfig, f"benchmarks.{kind}", *flags, "--backends", "aot_eager", "--json", path)
    assert done.returncode == 0, done.stderr
    assert len(Results.load(path, kind).rows) == 2
