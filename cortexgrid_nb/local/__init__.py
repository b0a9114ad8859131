"""The local grid: a background Ray cluster on this machine, with its registry and store in one directory."""
