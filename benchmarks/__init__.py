"""Benchmarks of Offramp against other tools, and on data shapes it was not tuned for. `make bench` runs them."""
