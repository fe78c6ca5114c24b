"""`tokenmill tune`: searches a grid of engine settings, with a benchmark for each trial."""
