"""The real controller against a model of Ray, Serve, GPUs and the store, in virtual time."""
