"""The model in `released/`. A file there is never written again: every later fusegen must load it as it is.

python -m tests.shipping.released_model tests/shipping/released/NEW.fusegen
"""

import sys

import torch

import fusegen


class Released(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(24.0).reshape(4, 6).sin())
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x, *, extra, scale):
        self.calls += 1
        hidden = (x @ self.weight + extra["bias"][:, None]).relu() * scale
        return {"scores": hidden.softmax(-1), "rest": (self.calls * 2, None)}


def inputs(rows):
    return (torch.randn(rows, 4),), {"extra": {"bias": torch.randn(rows)}, "scale": 0.5}


def save(path):
    rows = torch.export.Dim("rows", max=100)
    shapes = {"x": {0: rows}, "extra": {"bias": {0: rows}}, "scale": None}
    fusegen.save(Released(), path, *inputs(5), dynamic_shapes=shapes, options={"cpu_target": "cpp"})


if __name__ == "__main__":
    save(sys.argv[1])
