"""Benchmarks of flashnms beside its peers."""
