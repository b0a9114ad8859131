"""A class to a bundle, and back. No network."""
