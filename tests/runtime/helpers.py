import gc

import torch


def replayed(fn, **settings):
    return torch.compile(fn, backend="fusegen", mode="reduce-overhead", **settings)


def fill_free_blocks():
    """Tensors on the free parts of segments that earlier tests left pinned, which would hide what a test allocates."""
    reserved()
    segments = (segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == (0, 0))
    sizes = [block["size"] for segment in segments for block in segment["blocks"] if block["state"] == "inactive"]
    return [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sorted(sizes, reverse=True)]


def reserved():
    """Bytes that the allocator cannot give back. Its count of allocated bytes misses the pools of CUDA graphs."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()
