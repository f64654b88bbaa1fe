import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import torch
from torch._higher_order_ops.out_dtype import out_dtype

import fusegen


def on_another_machine(script, folder, **variables):
    """Runs the script in `folder`, in a fresh process with empty caches, and returns its last line as JSON."""
    caches = {name: str(folder / name) for name in ("FUSEGEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    root = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])}
    environment = os.environ | caches | root | variables
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def edited(path, copy, member, edit):
    """A copy of a saved file, after `edit` has changed one of its JSON members in place."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if name == member:
                edit(data := json.loads(content))
                content = json.dumps(data)
            new.writestr(name, content)
    return copy


def reloaded(model, folder, *args, **settings):
    fusegen.save(model, folder / "model", *args, **settings)
    return fusegen.load(folder / "model")


def module_of(forward, **attributes):
    """A module with this `forward`. A `torch.nn.Buffer` among the attributes is registered."""
    module = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def left_to_pytorch(x):
    """Has a higher-order op that fusegen does not compile."""
    return out_dtype(torch.ops.aten.mul.Tensor, torch.float64, x, x)
