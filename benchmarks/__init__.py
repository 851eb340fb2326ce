"""Speed and memory, as ratios to peers in one run. `scripts/benchmark` runs a module."""
