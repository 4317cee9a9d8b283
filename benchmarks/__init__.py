"""Times every op beside its peers: `python -m benchmarks --help`."""
