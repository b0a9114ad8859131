"""The gateway: the controller's HTTP API, and the request queue of unloaded models."""
