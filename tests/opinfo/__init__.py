"""fusegen against PyTorch's own database of ops and sample inputs. Run `python -m tests.opinfo --help`."""
