"""A saved file on other machines, and files that are not what they should be."""

import errno
import itertools
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import fusegen
from fusegen.runtime.cpp import toolchain
from tests.shipping import released_model
from tests.shipping.helpers import edited
from tests.shipping.released_model import Released, inputs

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    released_model.save(path := tmp_path_factory.mktemp("saved") / "model.fusegen")
    return path


def assert_answers(loaded):
    eager = Released().requires_grad_(False)
    for rows in (1, 7, 100):
        args, kwargs = inputs(rows)
        found, wanted = loaded(*args, **kwargs), eager(*args, **kwargs)
        torch.testing.assert_close(found, wanted)
        assert type(found["rest"]) is tuple


@pytest.mark.parametrize("file", sorted(Path(__file__).with_name("released").iterdir()), ids=lambda file: file.name)
def test_a_file_of_an_earlier_release_loads(file, tmp_path):
    assert_answers(fusegen.load(file))
    older = edited(file, tmp_path / "older", "manifest.json", lambda data: data["platform"].update(torch="2.0"))
    assert_answers(fusegen.load(older))


def test_a_file_names_no_path_of_its_maker(path):
    with zipfile.ZipFile(path) as file:
        contents = b"".join(map(file.read, file.namelist()))
    assert not any(str(folder).encode() in contents for folder in (Path(fusegen.__file__).parents[1], path.parent))


def test_another_torch_or_processor_needs_a_compiler(path, tmp_path):
    older = edited(path, tmp_path / "older", "manifest.json", lambda data: data["platform"].update(torch="2.0"))
    with mock.patch.object(toolchain, "compiler", lambda: None):
        assert_answers(fusegen.load(path))
        with pytest.raises(fusegen.LoadError, match=r"built for torch 2\.0, not .*found no C\+\+ compiler"):
            fusegen.load(older)
        with (
            mock.patch.object(toolchain, "instruction_sets", frozenset),
            pytest.raises(fusegen.LoadError, match=r"built for a processor with .*found no C\+\+ compiler"),
        ):
            fusegen.load(path)
    with mock.patch.object(toolchain, "instruction_sets", frozenset):
        assert_answers(fusegen.load(path))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data.update(version=3), "has format 3, and this fusegen reads up to 2"),
        (lambda data: data.update(format="other"), "was not written by fusegen.save"),
        (lambda data: data.pop("weights"), "damaged"),
        (lambda data: data["signature"].update(devices=["cuda:99"]), "runs on cuda:99, which this machine lacks"),
        (lambda data: data["signature"].update(ops=["absent.op.default"]), "import the module that defines it"),
    ],
)
def test_a_manifest_that_cannot_be_followed(edit, message, path, tmp_path):
    with pytest.raises(fusegen.LoadError, match=message):
        fusegen.load(edited(path, tmp_path / "edited", "manifest.json", edit))


def test_damaged_and_foreign_files(path, tmp_path):
    whole, other = path.read_bytes(), tmp_path / "other"
    torch.save(torch.ones(2), other)
    weight = Released().weight.detach().numpy().tobytes()
    for content in (other.read_bytes(), b"", b"text", whole[:-30], whole[30:], whole.replace(weight, weight[::-1])):
        other.write_bytes(content)
        with pytest.raises(fusegen.LoadError, match=r"not written by fusegen\.save"):
            fusegen.load(other)
    with pytest.raises(FileNotFoundError):
        fusegen.load(tmp_path / "absent")


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1 << position % 8]) + content[position + 1 :]


def test_any_damage_is_found(path, tmp_path):
    whole, other = path.read_bytes(), tmp_path / "other"
    first_weight = whole.index(b"data/0") - 30
    positions = [*range(60), *range(60, first_weight, 97), *range(first_weight, len(whole))]
    cut = (whole[:-count] for count in range(1, 120))
    for content in itertools.chain(cut, (flipped(whole, n) for n in positions), [whole + b"0", b"0" + whole]):
        other.write_bytes(content)
        with pytest.raises(fusegen.LoadError):
            fusegen.load(other)


def test_damaged_sizes_in_a_file_with_no_checksum(tmp_path):
    whole, other = Path(__file__).with_name("released").joinpath("1_cpp.fusegen").read_bytes(), tmp_path / "other"
    sizes = whole.rindex(b"data/0") - 26
    emptied = whole[: sizes - 4] + bytes(12) + whole[sizes + 8 :]
    for content in (emptied, *(flipped(whole, sizes + n) for n in range(8))):
        other.write_bytes(content)
        with pytest.raises(fusegen.LoadError, match="damaged"):
            fusegen.load(other)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    (old := tmp_path / "model").write_text("old")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "full")), pytest.raises(OSError, match="full"):
        released_model.save(old)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(5, 4).double()}, TypeError, "x must be torch.float32 on cpu, not torch.float64 on cpu"),
        ({"x": torch.ones(5, 4, device="meta")}, TypeError, "not torch.float32 on meta"),
        ({"x": torch.ones(5, 4).to_sparse()}, TypeError, "x must be a dense tensor"),
        ({"x": 3}, TypeError, "x must be a plain tensor"),
        ({"x": torch.ones(5)}, ValueError, "x must have 2 dimensions, not 1"),
        ({"x": torch.ones(5, 3)}, ValueError, "dimension 1 of x must be 4, not 3"),
        ({"x": torch.ones(101, 4)}, ValueError, "dimension 0 of x must be from 1 to 100, not 101"),
        ({"x": torch.ones(0, 4)}, ValueError, "from 1 to 100, not 0"),
        ({"x": torch.ones(6, 4)}, ValueError, r"dimension 0 of extra\['bias'\] must be 6 to match dimension 0 of x"),
        ({"extra": {}}, TypeError, r"extra must be a dict with the keys \['bias'\]"),
        ({"scale": 2.0}, ValueError, "scale was fixed at 0.5"),
        ({"other": 1}, TypeError, "saved with the arguments x, extra, scale"),
    ],
)
def test_wrong_inputs_are_refused(change, error, message, path):
    (x,), kwargs = inputs(5)
    loaded = fusegen.load(path)
    with pytest.raises(error, match=message):
        loaded(**{"x": x} | kwargs | change)
    assert loaded.weights["calls"] == 0


def test_other_layouts_and_modes_change_nothing(path):
    loaded, (_, kwargs), base = fusegen.load(path), inputs(5), torch.randn(21)
    layouts = (
        base[:20].view(4, 5).t(),
        base[1:].view(5, 4),
        base[:4].expand(5, 4),
        torch._neg_view(base[:20].view(5, 4)),
    )
    for x in (*layouts, torch.randn(5, 4, requires_grad=True)):
        wanted = Released()(x, **kwargs)["scores"].detach()
        for context in (torch.autocast("cpu"), torch.inference_mode()):
            with context:
                torch.testing.assert_close(loaded(x, **kwargs)["scores"], wanted)
