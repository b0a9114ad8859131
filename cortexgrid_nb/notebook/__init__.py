"""The magics and the panels: they parse and draw, and call the public API for everything else."""
