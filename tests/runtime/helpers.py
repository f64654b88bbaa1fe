import gc

import torch


def replayed(fn, **settings):
    return torch.compile(fn, backend="fusegen", mode="reduce-overhead", **settings)


def reserved():
    """Bytes that the allocator cannot give back. Its count of allocated bytes misses the pools of CUDA graphs."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()
