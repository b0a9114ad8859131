"""The `cortexgrid-nb` command."""
