"""GPU binaries on their way through a saved file. Triton really builds them for sm_90, and the driver is a mock."""

import contextlib
import json
import zipfile
from unittest import mock

import pytest
import torch
from torch.export import Dim

import fusegen
from fusegen import backend
from fusegen.runtime import builds, loader
from fusegen.runtime.triton import driver, launch
from fusegen.runtime.triton.worker import Card
from tests.gpu_code import CARDS
from tests.shipping.test_models import Function

GPU = torch.device("cuda", 0)
pytestmark = pytest.mark.quick


@contextlib.contextmanager
def mock_gpu(card):
    """Gives the binaries that are launched. Kernels on CPU tensors count as the GPU's. A lone warp spills."""
    launched, with_builds = [], backend.Artifact.with_builds

    def load(binary, types, *_):
        return lambda *args: launched.append(binary), 4096 * (binary.threads == 32)

    def on_gpu(launches):
        return [(name, GPU, arguments) for name, _, arguments in launches]

    def build_for_gpu(artifact, possible):
        return with_builds(artifact._replace(expected=on_gpu(artifact.expected)), on_gpu(possible))

    def interpret(kernel, grid, args):
        kernel.launch(1, grid, *args)

    with contextlib.ExitStack() as stack:
        for module in ("runtime.builds", "runtime.triton.launch", "shipping.loading"):
            stack.enter_context(mock.patch(f"fusegen.{module}.card_of", lambda _: card))
        cuda = {"device": contextlib.nullcontext, "current_device": lambda: 0, "device_count": lambda: 1, "init": list}
        for patch in (
            mock.patch.object(backend.Artifact, "with_builds", build_for_gpu),
            mock.patch.object(driver, "load", load),
            mock.patch.object(builds, "workers"),
            mock.patch.object(launch.Kernel, "_interpret", interpret),
            mock.patch.multiple(launch, current_device=lambda: 0, _lacks_shared_memory=lambda *_: False),
        ):
            stack.enter_context(patch)
        yield launched, mock.patch.multiple(torch.cuda, **cuda)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("saved") / "model", Function(lambda x: x.softmax(-1))
    settings = {"options": {"target": "sm_90", "cpu_target": "interpreter"}}
    with mock_gpu(CARDS["sm_90"]), mock.patch.object(torch.cuda, "device", contextlib.nullcontext):
        fusegen.save(model, path, (torch.ones(4, 40),), dynamic_shapes=({1: Dim("n", min=17, max=70)},), **settings)
    return path


def format_of(path):
    with zipfile.ZipFile(path) as file:
        return json.loads(file.read("manifest.json"))["version"], file.read("built/index.json").decode()


def test_only_a_kernel_with_a_later_setting_takes_the_second_format(path, tmp_path):
    version, index = format_of(path)
    assert version == 2 and "resident" in index
    options = {"target": "sm_90", "cpu_target": "interpreter"}
    with mock_gpu(CARDS["sm_90"]), mock.patch.object(torch.cuda, "device", contextlib.nullcontext):
        fusegen.save(Function(lambda x: x + 1), tmp_path / "model", (torch.ones(4, 40),), options=options)
    version, index = format_of(tmp_path / "model")
    assert version == 1 and "cubin" in index and "resident" not in index and "is_cooperative" not in index


def test_every_size_in_the_range_finds_a_binary(path):
    with (
        mock_gpu(CARDS["sm_90"]) as (launched, cuda),
        cuda,
        mock.patch.object(loader, "run_source", wraps=loader.run_source) as run,
    ):
        loaded = fusegen.load(path)
        for width in range(17, 71):
            loaded(torch.ones(4, width))
    assert [call.args[0].rpartition("/")[2] for call in run.call_args_list] == ["wrapper.py"]  # and so no Triton
    assert len(launched) == 54 and len(set(launched)) > 1
    assert all(binary.image.startswith(b"\x7fELF") and binary.threads > 32 for binary in launched)


def test_another_card_gets_a_rebuild_or_an_error(path):
    with mock_gpu(CARDS["sm_90"]) as (shipped, cuda), cuda:
        fusegen.load(path)(torch.ones(4, 40))
    with mock_gpu(Card("cuda", 80, 32)) as (rebuilt, cuda), cuda:
        fusegen.load(path)(torch.ones(4, 40))
        with (
            mock.patch.object(launch, "runnable", side_effect=RuntimeError("no such instruction")),
            pytest.raises(fusegen.LoadError, match="built for an sm_90 GPU: no such instruction"),
        ):
            fusegen.load(path)
    assert rebuilt[0].name == shipped[0].name and rebuilt[0].image != shipped[0].image


def test_a_less_aligned_binary_stands_in_but_never_a_more_aligned_one():
    card, settings = CARDS["sm_90"], launch.Settings("*fp32 size")
    some = launch.Variant(("*fp32", "i32"), (), (0,), 4, False)
    kernel = builds.BuiltKernel("k", "", builds.Built(["x", "n"], settings, {(some, card): "shipped"}), mock.Mock())
    with mock.patch.object(launch, "runnable", return_value="new"):
        found = [kernel.build(kernel.variant(args), card).result() for args in ((0, 16), (0, 3), (4, 16))]
    assert found == ["shipped", "shipped", "new"]
