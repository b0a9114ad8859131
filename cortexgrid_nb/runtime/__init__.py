"""The processes that run inside Ray, one package for each kind, and the modules that they share."""
