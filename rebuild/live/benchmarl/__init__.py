"""BenchMARL, running."""
