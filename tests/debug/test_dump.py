import logging
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusegen
from fusegen import scheduler, tuning
from fusegen.capture import GRAPH_PASSES
from fusegen.config import Options
from fusegen.runtime.cpp import toolchain
from fusegen.torch_internals import tensors
from tests.debug.helpers import arguments, compiled, line_of, only, plant, run_everything, run_script, two_kernels


def test_a_kernel_names_its_line_shapes_and_bytes(device, tmp_path, library_products):
    compiled(two_kernels, debug_dir=tmp_path)(*arguments(device))
    text = only(tmp_path.glob("*/kernels/add_relu_*")).read_text()
    assert f"helpers.py:{line_of(two_kernels, 'relu')}:" in text
    assert "Reads: x float32[8, 16]" in text and "Moves: 1,024 bytes" in text


def test_runs_get_their_own_folders_with_the_same_bytes(device, tmp_path):
    args = arguments(device)
    compiled(two_kernels)(*args)  # warms the cache
    (tmp_path / "two_kernels_0_0_inference").write_text("mine")
    for _ in range(2):
        compiled(two_kernels, debug_dir=tmp_path)(*args)
    first, second = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}
        for folder in sorted(tmp_path.glob("*_inference_run[23]"))
    )
    assert first == second and len(first) > 8
    assert (tmp_path / "two_kernels_0_0_inference").read_text() == "mine"


def test_folders_tell_role_recompile_and_rank(device, tmp_path, monkeypatch):
    def wave(x):
        return x.sin()

    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FUSEGEN_DEBUG_DIR", " ~/mes dépôts ")
    fn = compiled(wave)
    fn(torch.randn(4, device=device, requires_grad=True))
    fn(torch.randn(4, device=device))
    names = {path.name for path in (tmp_path / "mes dépôts").glob("*/")}
    assert names == {"wave_0_0_forward_rank3", "wave_0_0_backward_rank3", "wave_0_1_inference_rank3"}
    assert run_everything(tmp_path / "mes dépôts" / "wave_0_0_backward_rank3") == {0}  # although it never ran


@pytest.mark.parametrize("dynamic", [False, True])
def test_wrappers_and_kernels_run_alone(device, tmp_path, capsys, dynamic):
    def loss(table, tokens, labels, seen):
        seen.add_(1)
        scale = torch.tensor([1.0, 2.0, 3.0], device=table.device)
        return F.cross_entropy(F.dropout(table[tokens] * scale, 0.25), labels)

    table = torch.randn(5, 3, device=device, requires_grad=True)
    tokens, labels = torch.randint(5, (40,), device=device), torch.randint(3, (40,), device=device)
    compiled(loss, dynamic, debug_dir=tmp_path)(table, tokens, labels, torch.zeros(7, device=device)).backward()
    assert [run_everything(folder) for folder in tmp_path.glob("*/")] == [{0}, {0}]
    assert "of a copy's bandwidth" in capsys.readouterr().out


def test_the_halves_of_a_split_reduction_run_alone(either_device, tmp_path):
    compiled(lambda x: x.var(), debug_dir=tmp_path, target="tiny")(torch.randn(1000, device=either_device))
    assert len(list(tmp_path.glob("*/kernels/*"))) == 2
    assert run_everything(only(tmp_path.glob("*/"))) == {0}


def test_an_edited_kernel_is_judged_in_a_new_process(device, tmp_path):
    compiled(two_kernels, debug_dir=tmp_path)(*arguments(device))
    file = plant(tmp_path, "2.5", "3.5")
    script = [file] if file.suffix == ".py" else [file.parent.parent / "wrapper.py", file.stem]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, *script], capture_output=True, text=True, env=environment)
    assert done.returncode == 1 and "DISAGREES" in done.stdout and " us " in done.stdout, done.stderr


def test_a_program_uses_an_edit(either_device, tmp_path, library_products):
    x, weight = arguments(either_device)
    compiled(two_kernels, debug_dir=tmp_path)(x, weight)
    with pytest.warns(UserWarning, match="no edited file"):
        compiled(two_kernels, edits_dir=tmp_path)(x, weight)
    plant(tmp_path, "2.5", "3.5")
    with pytest.warns(UserWarning, match="runs the edited"):
        result = compiled(two_kernels, edits_dir=tmp_path, debug_dir=tmp_path)(x, weight)
    torch.testing.assert_close(result, (torch.relu(x + 1.5) @ weight * 3.5).softmax(-1))
    assert "3.5" in only(tmp_path.glob("*_run2/kernels/mul_*")).read_text()
    torch.testing.assert_close(compiled(two_kernels)(x, weight), two_kernels(x, weight))
    with pytest.warns(UserWarning, match="ignores"):
        result = compiled(two_kernels, edits_dir=tmp_path)(x, weight[:, :5])
    torch.testing.assert_close(result, two_kernels(x, weight[:, :5]))
    with pytest.raises(Exception, match="edits_dir must be"):
        compiled(two_kernels, edits_dir=tmp_path / "missing")(x, weight)


def test_an_edit_outlives_its_kernels_name(either_device, tmp_path, library_products):
    x, weight = arguments(either_device)
    with mock.patch("fusegen.codegen.wrapper.name_stem", return_value="older"):
        compiled(two_kernels, debug_dir=tmp_path)(x, weight)
    assert plant(tmp_path, "2.5", "3.5").stem == "older_1"
    with pytest.warns(UserWarning, match="runs the edited"):
        result = compiled(two_kernels, edits_dir=tmp_path)(x, weight)
    torch.testing.assert_close(result, (torch.relu(x + 1.5) @ weight * 3.5).softmax(-1))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_failed_compile_leaves_a_reproducer(device, tmp_path, monkeypatch, dynamic):
    with monkeypatch.context() as patch:
        patch.setattr("fusegen.backend.generate", lambda *_, **__: 1 / 0)
        with pytest.raises(Exception, match=r"repro\.py"):
            compiled(two_kernels, dynamic, debug_dir=tmp_path)(*arguments(device))
        folder = only(tmp_path.glob("*/"))
        assert {"graph.txt", "ir.txt", "schedule.txt"} < {path.name for path in folder.iterdir()}
        with pytest.raises(Exception, match="ZeroDivisionError"):
            run_script(folder / "repro.py")
    assert run_script(folder / "repro.py") == 0


@pytest.mark.parametrize(("target", "suffix", "load"), [("sm_90", "ptx", "ld.global"), ("gfx942", "amdgcn", "_load_")])
def test_assembly_without_the_gpu(tmp_path, target, suffix, load):
    compiled(lambda x: x.softmax(-1), debug_dir=tmp_path, target=target, cpu_target="auto")(torch.randn(4, 64))
    assert load in only(tmp_path.glob(f"*/{target}/*.{suffix}")).read_text()
    for path in (f"*/{target}/resources.txt", "*/index.html"):
        assert "registers, 0 bytes spilled" in only(tmp_path.glob(path)).read_text()


def test_torch_compile_debug(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DEBUG", "1")
    with torch._dynamo.config.patch(debug_dir_root=str(tmp_path)):
        compiled(two_kernels)(*arguments(device))
    assert only(tmp_path.glob("run_*/fusegen/two_kernels_*/wrapper.py"))


def test_output_code_is_logged_with_a_warm_cache(device, caplog, library_products):
    logger = logging.getLogger("torch.fusegen")
    logger.addHandler(caplog.handler)
    try:
        compiled(two_kernels)(*arguments(device))
        assert "def call" not in caplog.text
        torch._logging.set_logs(output_code=True)
        compiled(two_kernels)(*arguments(device))
    finally:
        torch._logging.set_logs()
        logger.removeHandler(caplog.handler)
    assert "def call" in caplog.text and "kernels/add_relu_0" in caplog.text


@pytest.mark.gpu
def test_the_profiler_shows_kernels_by_name(device, library_products):
    fn, args = compiled(two_kernels), arguments(device)
    fn(*args)
    with torch.profiler.profile() as profile:
        fn(*args)
        torch.cuda.synchronize()
    assert "add_relu_0" in {event.name for event in profile.events()}


@pytest.mark.quick
@pytest.mark.skipif(not toolchain.compiler(), reason="needs a C++ compiler")
def test_the_profiler_shows_cpp_kernels_and_only_then_are_events_made(tmp_path):
    fn, args = compiled(two_kernels, cpu_target="cpp", debug_dir=tmp_path), arguments("cpu")
    with mock.patch.object(tensors, "profiler_event", wraps=tensors.profiler_event) as event:
        fn(*args)
        assert not event.called
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            fn(*args)
        fn(*args)
        assert event.call_count == 2
    dumped = {path.stem for path in tmp_path.glob("*/kernels/*.cpp")}
    assert len(dumped) == 2 and dumped < {event.name for event in profile.events()}


def test_the_index_spares_a_page_of_the_users(device, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    compiled(lambda x: x.sin(), debug_dir=tmp_path)(torch.ones(2, device=device))
    assert (tmp_path / "index.html").read_text() == "mine"
    assert "lambda_0_0_inference/index.html" in (tmp_path / "fusegen_index.html").read_text()
    assert "../fusegen_index.html" in only(tmp_path.glob("*/index.html")).read_text()


def test_every_pass_is_timed_and_its_changes_are_shown(device, tmp_path):
    report = fusegen.explain(two_kernels, options={"debug_dir": tmp_path})(*arguments(device))
    folder = only(tmp_path.glob("*/"))
    listed = re.findall(r"(.+?)  +(.+)", (folder / "passes.txt").read_text())
    by_default = (each for each in GRAPH_PASSES if not each.option or getattr(Options, each.option))
    on_graphs = [each.run.__name__ for each in by_default if {"dynamo", "inference"} & set(each.roles)]
    on_schedules = [run.__name__ for run in (*scheduler.PASSES, *tuning.PASSES)]
    assert [name for name, _ in listed] == [*on_graphs, "the lowering", *on_schedules, "code generation"]
    assert list(report.pass_seconds) == list(dict(listed)) and min(report.pass_seconds.values()) > 0
    assert "launch" in (folder / dict(listed)["order_and_pack"]).read_text()
