"""Calls to a deployed model, from a notebook or from another model. It needs neither Ray nor the store."""
