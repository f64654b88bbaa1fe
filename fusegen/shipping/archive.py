"""The saved file: a zip of a manifest, sources, weights and binaries. docs/shipping.md describes it.

Every later fusegen must read format 1, so its keys are never renamed, and their meanings never change.
"""

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusegen.runtime.artifact import Artifact
from fusegen.runtime.builds import Builds, Built, platform_facts
from fusegen.runtime.cuda_graphs.replay import Replay
from fusegen.runtime.entry import Entry
from fusegen.runtime.files import replacing
from fusegen.runtime.triton.driver import Binary
from fusegen.runtime.triton.launch import Settings
from fusegen.runtime.triton.worker import Card, Variant
from fusegen.shipping.plain import from_json, to_json
from fusegen.torch_internals.tensors import storage_id_of

FORMAT, VERSION = "fusegen", 1
MANIFEST, BUILDS, LIBRARY = "manifest.json", "built/index.json", "built/library.so"
CHUNK_BYTES = 2**24
# What a damaged zip raises. A changed bit can ask for a password, or for an unknown method of compression.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, OSError, ValueError, TypeError, NotImplementedError)


class LoadError(RuntimeError):
    """A file is not a whole saved model, or cannot run on this machine."""


class Saved(NamedTuple):
    artifact: Artifact
    weights: Mapping[str, Tensor]  # the wrapper's first inputs
    signature: Mapping[str, Any]  # of the call, as `inputs.py` and `structures.py` read it
    platform: Mapping[str, Any]


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _member(name: str) -> zipfile.ZipInfo:
    """It has no date, so that equal models give equal files. Weights hardly compress, and would load slowly."""
    member = zipfile.ZipInfo(name)
    member.compress_type = zipfile.ZIP_STORED if name.startswith("data/") else zipfile.ZIP_DEFLATED
    member.external_attr = 0o644 << 16
    return member


def _write_tensors(file: zipfile.ZipFile, tensors: Mapping[str, Tensor], written: dict[int, str]) -> dict[str, Any]:
    """Tensors that share memory, such as tied weights, share a member."""
    described = {}
    for name, tensor in tensors.items():
        if (key := storage_id_of(tensor)) not in written:
            written[key] = f"data/{len(written)}"
            with file.open(_member(written[key]), "w", force_zip64=True) as member:
                for chunk in _bytes_of(tensor.untyped_storage()).split(CHUNK_BYTES):
                    member.write(chunk.cpu().numpy().data)
        layout = {"shape": [*tensor.shape], "strides": [*tensor.stride()], "offset": tensor.storage_offset()}
        described[name] = {"data": written[key], "dtype": to_json(tensor.dtype), "device": str(tensor.device), **layout}
    return described


def _read_tensors(file: zipfile.ZipFile, described: Mapping[str, Any], read: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {}
    for name, facts in described.items():
        if (data := facts["data"]) not in read:
            memory = torch.empty(file.getinfo(data).file_size, dtype=torch.uint8, device="cpu")
            with file.open(data) as member:
                count = sum(member.readinto(chunk.numpy()) for chunk in memory.split(CHUNK_BYTES))  # type: ignore
            if count != len(memory):
                raise EOFError(f"{data} ends early")
            read[data] = memory.to(facts["device"]).untyped_storage()
        tensor = torch.empty(0, dtype=from_json(facts["dtype"]), device=facts["device"])
        tensors[name] = tensor.set_(read[data], facts["offset"], facts["shape"], facts["strides"])
    return tensors


def _write_builds(file: zipfile.ZipFile, builds: Builds, replay: Replay | None) -> None:
    kernels = {}
    for name, built in builds.kernels.items():
        binaries = []
        for number, ((variant, card), binary) in enumerate(sorted(built.binaries.items())):
            file.writestr(_member(path := f"built/{name}.{number}.cubin"), binary.image)
            binaries.append([variant, card, binary._asdict() | {"image": path}])
        kernels[name] = [built.parameters, built.settings._asdict(), binaries]
    file.writestr(_member(LIBRARY), builds.library)
    index = {"kernels": kernels, "instruction_sets": builds.instruction_sets}
    file.writestr(_member(BUILDS), json.dumps(to_json(index)))
    file.writestr(_member("built/replay.json"), json.dumps(to_json(replay and replay._asdict())))


def _read_builds(file: zipfile.ZipFile) -> Builds:
    index, kernels = from_json(json.loads(file.read(BUILDS))), {}
    for name, (parameters, settings, listed) in index["kernels"].items():
        binaries = {
            (Variant(*variant), Card(*card)): Binary(**binary | {"image": file.read(binary["image"])})
            for variant, card, binary in listed
        }
        kernels[name] = Built(parameters, Settings(**settings), binaries)
    return Builds(platform_facts(), kernels, file.read(LIBRARY), index["instruction_sets"])


def _read_replay(file: zipfile.ZipFile) -> Replay | None:
    fields = from_json(json.loads(file.read("built/replay.json")))
    if fields and fields.keys() != Replay()._asdict().keys():
        return Replay("it was saved by another version of fusegen")
    return Replay(**fields) if fields else None


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Any]:
    """The new file survives a crash, and keeps the old one's permissions."""
    with replacing(path) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            os.chmod(file.name, path.stat().st_mode & 0o777)


def write(path: Path, saved: Saved) -> None:
    artifact, written = saved.artifact, dict[int, str]()
    assert artifact.builds
    with _replacing(path.resolve()) as stream, zipfile.ZipFile(stream, "w") as file:
        for name, source in artifact.files.items():
            file.writestr(_member(name), source)
        _write_builds(file, artifact.builds, artifact.replay)
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "platform": saved.platform,
            "sources": [*artifact.files],
            "launches": [[name, str(device), arguments] for name, device, arguments in artifact.expected],
            "weights": _write_tensors(file, saved.weights, written),
            "constants": _write_tensors(file, artifact.constants, written),
            "signature": saved.signature,
        }
        file.writestr(_member(MANIFEST), json.dumps(manifest))


def _manifest(file: zipfile.ZipFile, path: Path) -> dict[str, Any]:
    manifest = json.loads(file.read(MANIFEST)) if MANIFEST in file.namelist() else None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise LoadError(f"{path} was not written by fusegen.save")
    if manifest["version"] > VERSION:
        raise LoadError(f"{path} has format {manifest['version']}, and this fusegen reads up to {VERSION}. Upgrade it.")
    for device in map(torch.device, manifest["signature"]["devices"]):
        if device.type == "cuda" and device.index >= torch.cuda.device_count():
            raise LoadError(f"{path} runs on {device}, which this machine lacks. Save the model again on the CPU.")
    return manifest


def _contents(file: zipfile.ZipFile, manifest: Mapping[str, Any]) -> Saved:
    storages: dict[str, Any] = {}
    artifact = Artifact(
        {name: file.read(name).decode() for name in manifest["sources"]},
        _read_tensors(file, manifest["constants"], storages),
        [(name, torch.device(device), tuple(arguments)) for name, device, arguments in manifest["launches"]],
        _read_replay(file),
        entry=Entry(has_calls=True),
        builds=_read_builds(file) if manifest["platform"] == platform_facts() else None,
    )
    weights = _read_tensors(file, manifest["weights"], storages)
    return Saved(artifact, weights, manifest["signature"], manifest["platform"])


def read(path: Path) -> Saved:
    """The zip's checksums are checked as its members are read."""
    with open(path, "rb") as stream:
        try:
            with zipfile.ZipFile(stream) as file:
                if any(member.flag_bits & 1 for member in file.infolist()):
                    raise zipfile.BadZipFile("it asks for a password")
                return _contents(file, _manifest(file, path))
        except _DAMAGE as error:
            problem = f"{path} is damaged or cut short, or was not written by fusegen.save"
            raise LoadError(f"{problem} ({type(error).__name__}: {error})") from error
