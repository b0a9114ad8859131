"""GPU access. This package imports nothing else of the product, and runs on Python 3.12."""
