"""The router: HAProxy, which sends each request to a running replica or to the gateway."""
