"""Custom ops that have the names of attention's steps, and other meanings."""

import torch

_library = torch.library.Library("namesakes", "DEF")
_library.define("softmax(Tensor x, int dim, float temperature) -> Tensor")
_library.impl("softmax", lambda x, dim, temperature: (x / temperature).softmax(dim), "CompositeImplicitAutograd")
_library.define("matmul(Tensor a, Tensor b) -> Tensor")
_library.impl("matmul", lambda a, b: a @ b + 1, "CompositeImplicitAutograd")
_library.define("dropout(Tensor x, float p, bool training) -> Tensor")
_library.impl("dropout", lambda x, p, training: x * p, "CompositeImplicitAutograd")
namesakes = torch.ops.namesakes
