"""What people run: the command line, local servers and the demo."""
