"""The only importer of Ray, apart from the actors' entry points."""
