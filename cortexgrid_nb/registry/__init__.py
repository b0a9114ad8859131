"""Versions of models: listed in MLflow, with their bytes in the store."""
