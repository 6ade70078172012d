"""Benchmarks of flashnms beside its peers."""

import logging

# Importing torch.utils.benchmark warns, on a machine with no GPU, about a builder that is unused.
logging.getLogger("torch.utils.cpp_extension").addFilter(
    lambda line: line.levelno > logging.WARNING
)
