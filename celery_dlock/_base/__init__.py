"""Time, threads and the reading of values, which every other folder may use."""
