"""Exact, fast position encodings for PyTorch."""
