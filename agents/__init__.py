"""What runs for one task: the model loop or a handler function."""
