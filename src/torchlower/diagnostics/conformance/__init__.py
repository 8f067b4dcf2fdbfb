"""Compares torchlower with eager PyTorch on PyTorch's own OpInfo database. Run `python -m sweep --help`."""
