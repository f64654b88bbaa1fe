"""The rest of PyTorch keeps working."""
