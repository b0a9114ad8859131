"""The kernel's side of a grid. It uses HTTP only, and never joins Ray."""
