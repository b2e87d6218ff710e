"""What the service does under swaps, faults, overload and drift: `python -m benchmarks.soak`."""
