"""The processes that run once on each node."""
