"""A replica: one process that serves one model."""
