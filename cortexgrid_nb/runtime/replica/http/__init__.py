"""Serving a replica's requests."""
