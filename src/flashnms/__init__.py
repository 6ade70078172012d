"""Exact, fast non-maximum suppression for PyTorch."""
