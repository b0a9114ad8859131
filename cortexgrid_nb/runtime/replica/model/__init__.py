"""Loading, running and updating the served class."""
