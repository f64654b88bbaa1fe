"""The saved file: a zip of a manifest, sources, weights and binaries. docs/shipping.md describes it.

Every later fusegen must read every format, so keys are never renamed, and their meanings never change.
"""

import contextlib
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusegen.runtime.artifact import Artifact, Body
from fusegen.runtime.builds import Builds, Built, platform_facts
from fusegen.runtime.cuda_graphs.replay import Replay
from fusegen.runtime.entry import Entry
from fusegen.runtime.files import replacing
from fusegen.runtime.triton.driver import Binary
from fusegen.runtime.triton.launch import Settings
from fusegen.runtime.triton.user_kernel import UserKernel
from fusegen.runtime.triton.worker import Card, Variant
from fusegen.shipping import checksum
from fusegen.shipping.plain import from_json, to_json
from fusegen.torch_internals.tensors import storage_id_of

FORMAT, VERSION = "fusegen", 2
MANIFEST, BUILDS, LIBRARY = "manifest.json", "built/index.json", "built/library.so"
REPLAY = "built/replay.json"
CHUNK_BYTES = 2**24
_VARIANT_FIELDS = 6  # the later ones tell no two of a saved kernel's binaries apart
_OF_FORMAT_2 = ("is_cooperative", "resident")  # among a kernel's settings
# What a damaged zip raises. A changed bit can ask for a later version of the zip format.
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, LookupError, OSError, OverflowError, ValueError)
_DAMAGE += (TypeError, NotImplementedError)  # type: ignore[assignment]


class LoadError(RuntimeError):
    """A file is not a whole saved model, or cannot run on this machine."""


class Saved(NamedTuple):
    """One program. A file may hold variants of it, for calls that take another path through the module."""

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
        last = facts["offset"] + sum((n - 1) * step for n, step in zip(facts["shape"], facts["strides"], strict=True))
        if all(facts["shape"]) and (last + 1) * tensor.itemsize > read[data].nbytes():  # `set_` would enlarge it
            raise EOFError(f"{data} is too short for {name}")
        tensors[name] = tensor.set_(read[data], facts["offset"], facts["shape"], facts["strides"])
    return tensors


def _write_builds(file: zipfile.ZipFile, folder: str, builds: Builds, replay: Replay | None) -> None:
    kernels = {}
    for name, built in builds.kernels.items():
        binaries = []
        for number, ((variant, card), binary) in enumerate(sorted(built.binaries.items())):
            file.writestr(_member(path := f"{folder}built/{name}.{number}.cubin"), binary.image)
            binaries.append([variant[:_VARIANT_FIELDS], card, binary._asdict() | {"image": path}])
        settings = {key: value for key, value in built.settings._asdict().items() if value or key not in _OF_FORMAT_2}
        kernels[name] = [built.parameters, settings, binaries]
    file.writestr(_member(folder + LIBRARY), builds.library)
    index = {"kernels": kernels, "instruction_sets": builds.instruction_sets}
    file.writestr(_member(folder + BUILDS), json.dumps(to_json(index)))
    file.writestr(_member(folder + REPLAY), json.dumps(to_json(replay and replay._asdict())))


def _read_builds(file: zipfile.ZipFile, folder: str) -> Builds:
    index, kernels = from_json(json.loads(file.read(folder + BUILDS))), {}
    for name, (parameters, settings, listed) in index["kernels"].items():
        binaries = {
            (Variant(*variant), Card(*card)): Binary(**binary | {"image": file.read(binary["image"])})
            for variant, card, binary in listed
        }
        kernels[name] = Built(parameters, Settings(**settings), binaries)
    return Builds(platform_facts(), kernels, file.read(folder + LIBRARY), index["instruction_sets"])


def _read_replay(file: zipfile.ZipFile, folder: str) -> Replay | None:
    fields = from_json(json.loads(file.read(folder + REPLAY)))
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


def _of_kind(artifact: Artifact, kind: type) -> dict[str, Any]:
    return {name: constant for name, constant in artifact.constants.items() if isinstance(constant, kind)}


def _write_user_kernel(file: zipfile.ZipFile, folder: str, kernel: UserKernel) -> dict[str, Any]:
    paths = [f"{folder}{number}.py" for number in range(len(kernel.sources))]
    for path, source in zip(paths, kernel.sources, strict=True):
        file.writestr(_member(path), source)
    return {"name": kernel.name, "sources": paths}


def _write_artifact(file: zipfile.ZipFile, folder: str, artifact: Artifact, written: dict[int, str]) -> dict[str, Any]:
    assert artifact.builds
    for name, source in artifact.files.items():
        file.writestr(_member(folder + name), source)
    _write_builds(file, folder, artifact.builds, artifact.replay)
    described: dict[str, Any] = {
        "sources": [*artifact.files],
        "launches": [[name, str(device), arguments] for name, device, arguments in artifact.expected],
        "constants": _write_tensors(file, _of_kind(artifact, Tensor), written),
    }
    for name, body in _of_kind(artifact, Body).items():
        described.setdefault("bodies", {})[name] = _write_artifact(
            file, f"{folder}bodies/{name}/", body.artifact, written
        )
    for name, kernel in _of_kind(artifact, UserKernel).items():
        described.setdefault("user_kernels", {})[name] = _write_user_kernel(
            file, f"{folder}user_kernels/{name}/", kernel
        )
    return described


def _write_program(file: zipfile.ZipFile, folder: str, saved: Saved, written: dict[int, str]) -> dict[str, Any]:
    weights = _write_tensors(file, saved.weights, written)
    return _write_artifact(file, folder, saved.artifact, written) | {"weights": weights, "signature": saved.signature}


def _has_later_settings(saved: Saved) -> bool:
    kernels = saved.artifact.builds.kernels.values() if saved.artifact.builds else ()
    return any(getattr(kernel.settings, name) for kernel in kernels for name in _OF_FORMAT_2)


def _folder(number: int) -> str:
    return f"variants/{number}/" if number else ""


def write(path: Path, programs: Sequence[Saved]) -> None:
    written: dict[int, str] = {}
    with _replacing(path.resolve()) as stream:
        with zipfile.ZipFile(stream, "w") as file:
            first, *others = (_write_program(file, _folder(n), saved, written) for n, saved in enumerate(programs))
            # The earliest format that holds it, so that earlier releases load what they can.
            has_bodies = any(program.keys() & {"bodies", "user_kernels"} for program in (first, *others))
            version = 2 if has_bodies or any(map(_has_later_settings, programs)) else 1
            manifest = {"format": FORMAT, "version": version, "platform": programs[0].platform, **first}
            file.writestr(_member(MANIFEST), json.dumps(manifest | ({"variants": others} if others else {})))
            file.comment = checksum.BLANK
        stream.flush()
        with open(stream.name, "r+b") as finished:
            checksum.fill_in(finished)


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


def _read_artifact(
    file: zipfile.ZipFile, folder: str, described: Mapping[str, Any], storages: dict[str, Any], builds_fit: bool
) -> Artifact:
    constants: dict[str, Any] = _read_tensors(file, described["constants"], storages)
    for name, body in described.get("bodies", {}).items():
        constants[name] = Body(_read_artifact(file, f"{folder}bodies/{name}/", body, storages, builds_fit))
    for name, kernel in described.get("user_kernels", {}).items():
        constants[name] = UserKernel(kernel["name"], [file.read(path).decode() for path in kernel["sources"]])
    return Artifact(
        {name: file.read(folder + name).decode() for name in described["sources"]},
        constants,
        [(name, torch.device(device), tuple(arguments)) for name, device, arguments in described["launches"]],
        _read_replay(file, folder),
        entry=Entry(has_calls=True),
        builds=_read_builds(file, folder) if builds_fit else None,
    )


def _read_programs(file: zipfile.ZipFile, manifest: Mapping[str, Any]) -> Iterator[Saved]:
    storages: dict[str, Any] = {}
    for number, program in enumerate([manifest, *manifest.get("variants", ())]):
        artifact = _read_artifact(file, _folder(number), program, storages, manifest["platform"] == platform_facts())
        weights = _read_tensors(file, program["weights"], storages)
        yield Saved(artifact, weights, program["signature"], manifest["platform"])


def _check_directory(file: zipfile.ZipFile, size: int) -> None:
    """zipfile believes it, and checks a member's checksum only on reaching what it takes for the member's end."""
    for member in file.infolist():
        is_stored = member.compress_type == zipfile.ZIP_STORED
        is_known = (is_stored or member.compress_type == zipfile.ZIP_DEFLATED) and not member.flag_bits & 1
        if not is_known or member.compress_size > size or (is_stored and member.file_size != member.compress_size):
            raise zipfile.BadZipFile(f"the directory's entry for {member.filename} is wrong")


def read(path: Path) -> list[Saved]:
    """The members' own checksums are checked as they are read."""
    with open(path, "rb") as stream:
        try:
            with zipfile.ZipFile(stream) as file:
                checksum.check(stream, file)
                _check_directory(file, os.fstat(stream.fileno()).st_size)
                return [*_read_programs(file, _manifest(file, path))]
        except _DAMAGE as error:
            problem = f"{path} is damaged or cut short, or was not written by fusegen.save"
            raise LoadError(f"{problem} ({type(error).__name__}: {error})") from error
