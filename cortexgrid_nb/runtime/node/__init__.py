"""What runs once on each node: its monitor, its fork server, its disk and its packages."""
