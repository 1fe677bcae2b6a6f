"""How a file becomes tokens and figures: architectures, generation, sampling and benchmarks."""
