"""A run's results, and their form on disk."""

import json
import os
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.timing import DEVICE, ON_GPU, copy_bandwidth

FORMAT_VERSION = 1


class ResultsError(Exception):
    pass


@dataclass
class Results:
    """Each row names a `workload`, its `group` and a `backend`, and holds figures, or a traceback under `failed`."""

    kind: str  # "race", "sweep" or "scaling"
    machine: dict
    settings: dict
    rows: list[dict] = field(default_factory=list)

    @property
    def on_gpu(self):
        return self.machine["device"] == "cuda"

    @property
    def is_survey(self):
        """A race in reused workers, whose rows have no wall times and no first calls."""
        return self.settings.get("survey", False)

    @property
    def backends(self):
        return list(dict.fromkeys(row["backend"] for row in self.rows))

    @property
    def groups(self):
        return list(dict.fromkeys(row["group"] for row in self.rows))

    @property
    def failures(self):
        return [row for row in self.rows if "failed" in row]

    def find(self, workload, backend):
        """That pair's row, if it ran and passed."""
        rows = (row for row in self.rows if (row["workload"], row["backend"]) == (workload, backend))
        return next((row for row in rows if "failed" not in row), None)

    def ratio(self, row, baseline, figure):
        """The baseline backend's figure over this row's, if both have it."""
        theirs = (self.find(row["workload"], baseline) or {}).get(figure)
        return theirs / row[figure] if theirs and row.get(figure) and "failed" not in row else None

    def floor_share(self, row):
        """The time that the least traffic takes at the copy bandwidth, over the kernels' time."""
        if row.get("floor_bytes") and row.get("gpu_us"):
            return row["floor_bytes"] / self.machine["copy_bytes_per_us"] / row["gpu_us"]
        return None

    def save(self, path):
        """Replace the file in one step, so that a run cut short leaves its finished rows readable."""
        partial = Path(f"{path}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps({"format": FORMAT_VERSION} | asdict(self), indent=1) + "\n")
        os.replace(partial, path)

    @classmethod
    def load(cls, path, kind):
        try:
            saved = json.loads(Path(path).read_text())
        except (OSError, ValueError) as error:
            raise ResultsError(f"cannot read {path}: {error}") from error
        if not isinstance(saved, dict) or saved.get("format") != FORMAT_VERSION:
            raise ResultsError(f"{path} does not hold results in format {FORMAT_VERSION}")
        if saved.get("kind") != kind:
            raise ResultsError(f"{path} holds results of a {saved.get('kind')}, not of a {kind}")
        try:
            return cls(kind, saved["machine"], saved["settings"], saved["rows"])
        except KeyError as error:
            raise ResultsError(f"{path} lacks the field {error}") from error


def installed_version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_processor():
    return f"{torch.backends.cpu.get_cpu_capability()} CPU on {torch.get_num_threads()} threads"


def describe_machine():
    machine = {
        "device": DEVICE,
        "name": torch.cuda.get_device_name() if ON_GPU else describe_processor(),
        "torch": str(torch.__version__),
        "triton": installed_version("triton"),
        "copy_bytes_per_us": copy_bandwidth(),
    }
    torch.cuda.empty_cache()
    return machine
