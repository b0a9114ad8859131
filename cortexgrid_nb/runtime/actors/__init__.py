"""The entry points that Ray starts. Each joins one kind of process to the Ray adapter."""
