"""The controller: the one writer of deployments."""
