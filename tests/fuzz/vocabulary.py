"""The names that drawn programs may use: makers of inputs, and plain forms of ops that float64 lacks."""

import math

import torch
import torch.nn.functional as F
from torch._higher_order_ops import associative_scan, scan
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from tests.attention.namesakes import namesakes

__all__ = ["AuxRequest", "F", "checkpoint", "create_block_mask", "flex_attention", "math", "namesakes"]
__all__ += ["associative_scan", "scan"]

FP8 = torch.float8_e4m3fn


def laid_out(values, layout):
    """The same values, with other strides or at another address. Memory that is no element holds poison."""

    def room(*shape):
        return values.new_full(shape, math.nan if values.is_floating_point() else 77)

    shape, rank = values.shape, values.dim()
    if layout == "transposed" and rank > 1:
        view = room(*shape[:-2], shape[-1], shape[-2]).mT
    elif layout == "reversed" and rank > 1:
        view = room(*shape[::-1]).permute(*reversed(range(rank)))
    elif layout == "heads_inside" and rank > 2:
        view = room(*shape[:-3], shape[-2], shape[-3], shape[-1]).transpose(-2, -3)
    elif layout == "channels_last" and rank > 2:
        view = room(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    elif layout == "gapped" and rank:
        view = room(*shape[:-1], 2 * shape[-1] + 1)[..., 1::2]
    elif layout == "padded" and rank:
        view = room(*shape[:-1], shape[-1] // 16 * 16 + 32)[..., 16 : 16 + shape[-1]]
    elif layout == "offset":
        view = room(values.numel() + 1)[1:].view(shape)
    else:
        return values
    return view.copy_(values)


def randn(shape, dtype, layout=None, scale=1.0, grad=False):
    return laid_out((torch.randn(shape) * scale).to(dtype), layout).requires_grad_(grad)


def whole(shape, dtype, layout=None):
    """The same numbers on every device."""
    return laid_out(torch.randint(-4, 5, shape, device="cpu").to(torch.get_default_device(), dtype), layout)


def group_ends(count, total, multiple=1):
    """Some groups are empty."""
    ends = (torch.randint(total + 1, (count,)).sort().values // multiple * multiple).int()
    ends[count // 2], ends[-1] = ends[count // 2 - 1], total
    return ends


def by_row_groups(x, w, ends):
    pieces = x.tensor_split(ends[:-1].tolist())
    return torch.cat([piece @ w[group] for group, piece in enumerate(pieces)])


def by_inner_groups(a, b, ends):
    cuts = ends[:-1].tolist()
    return torch.stack([left @ right for left, right in zip(a.tensor_split(cuts, 1), b.tensor_split(cuts))])


@torch.compiler.nested_compile_region
def region(x, w):
    return F.silu(x * w).softmax(-1) + x


@torch.compiler.nested_compile_region
def outer_region(x, w):
    return region(x.sin(), w) * 2


def weighted(x):
    return x * (torch.arange(x.numel(), device=x.device) * 5 % 9 - 4).view(x.shape)


def without_gradient(x, dtype):
    with torch.no_grad():
        return x.to(dtype, copy=True)


def grid(q, k):
    """The batch, head, row and column of each score."""
    sizes = (*q.shape[:3], k.shape[2])
    return [torch.arange(n, device=q.device).view(-1, *[1] * (3 - dim)) for dim, n in enumerate(sizes)]


def random_lists(batch, heads, rows, cols, block, mask_mod):
    """A BlockMask whose lists have nothing to do with its function."""
    kinds = torch.randint(3, (batch, heads, -(-rows // block), -(-cols // block)))
    lists = [
        each.int()
        for kind in (1, 2)
        for each in ((kinds == kind).sum(-1), (kinds != kind).int().argsort(dim=-1, stable=True))
    ]
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=block, mask_mod=mask_mod, seq_lengths=(rows, cols))


def _listed(counts, indices, block, i, j):
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    table = (F.one_hot(indices.long(), indices.shape[-1]).bool() & is_listed[..., None]).any(-2)
    return table[:, :, i // block[0], j // block[1]]


def allowed_by(blocks, q, k):
    if blocks is None:
        return None
    b, h, i, j = grid(q, k)
    partial = _listed(blocks.kv_num_blocks, blocks.kv_indices, blocks.BLOCK_SIZE, i, j)
    full = _listed(blocks.full_kv_num_blocks, blocks.full_kv_indices, blocks.BLOCK_SIZE, i, j)
    return full | partial & blocks.mask_mod(b, h, i, j)


def dense_attention(q, k, v, allowed, score_mod=None, scale=None):
    """The result, the log-sum-exp and the largest score. Keys that no row of their head sees may hold anything."""
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    allowed = (q.new_ones((), dtype=torch.bool) if allowed is None else allowed).expand(*q.shape[:3], k.shape[2])
    k, v = (torch.where(allowed.any(-2)[..., None], x, 0) for x in (k, v))
    scores = q.to(wide) @ k.to(wide).mT * (scale or q.shape[-1] ** -0.5)
    scores = score_mod(scores, *grid(q, k)) if score_mod else scores
    is_empty = ~allowed.any(-1)
    scores = scores.masked_fill(~allowed, -math.inf).masked_fill(is_empty[..., None], 0)
    weights = scores.softmax(-1).masked_fill(is_empty[..., None], 0)
    statistics = (x.masked_fill(is_empty, -math.inf) for x in (scores.logsumexp(-1), scores.detach().amax(-1)))
    return weights.to(v.dtype) @ v, *statistics


def flex(q, k, v, score_mod, blocks):
    """As `dense_attention`. PyTorch refuses the largest score on a CPU."""
    request = AuxRequest(lse=True, max_scores=q.is_cuda)
    result, aux = flex_attention(q, k, v, score_mod, blocks, enable_gqa=True, return_aux=request)
    return result, aux.lse, aux.max_scores


def looped(step, carry, slices, dim, result, flaw=None, at=0, backwards=False, into="stack"):
    """A Python loop over time, as a tuple of its stacked results and its last carry. The flaw is in step `at`."""
    steps, outs, extra = range(slices[0].shape[dim]), [], 0
    for t in reversed(steps) if backwards else steps:
        own, before = [x.select(dim, t - (flaw == "another slice" and t == at)) for x in slices], carry
        carry = step(carry, *own)
        if flaw == "in place" or (flaw == "once in place" and t == at):
            carry = carry.clone().mul_(0.75)
        if flaw == "random":  # whatever is drawn, the carry keeps its value
            carry = torch.where(torch.rand_like(carry) < 0.5, carry, carry.clone())
        if t == at:
            carry = carry * 0.5 if flaw == "another step" else carry.detach() if flaw == "detached" else carry
            extra = carry * 2 if flaw == "read" else 0
        outs.append(result(before, carry, *own))
    outs = outs[::-1] if backwards else outs
    if into != "slices":
        return torch.stack(outs, dim) if into == "stack" else torch.cat(outs, 0), carry + extra
    whole = outs[0].new_zeros(len(outs), *outs[0].shape)
    for t, out in enumerate(outs):
        whole[t] = out
    return whole, carry + extra


def plain_scan(step, carry, slices, reverse=False):
    outs, order = [], -1 if reverse else 1
    for own in [*zip(*(x.unbind() for x in slices))][::order]:
        carry, out = step(carry, own)
        outs.append(out)
    return carry, torch.stack(outs[::order])


def plain_associative_scan(combine, slices, dim, reverse=False, combine_mode=None):
    outs, order = [], -1 if reverse else 1
    for own in [*zip(*(x.unbind(dim) for x in slices))][::order]:
        outs.append(combine(outs[-1], own) if outs else own)
    return [torch.stack(each[::order], dim) for each in zip(*outs)]


def substituted(matrix, skipped=0):
    """Forward substitution, row by row."""
    for i in range(1, matrix.shape[-1]):
        if i != skipped:
            row, square = matrix[..., i, :i].clone(), matrix[..., :i, :i].clone()
            matrix[..., i, :i] = row + (row[..., None] * square).sum(-2)
    return matrix
