"""The package's own code, on a simulated clock, broker and store. See docs/simulation.md."""
