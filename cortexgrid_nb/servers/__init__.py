"""The classes that serve a source with no class. They use only the public API, and stored bundles name them."""
