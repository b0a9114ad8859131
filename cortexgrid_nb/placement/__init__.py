"""Pure planning: a snapshot and a time in, a plan out. The preview and the scheduler share it."""
