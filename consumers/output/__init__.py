"""What a worker publishes."""
