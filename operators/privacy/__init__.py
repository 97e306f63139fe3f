"""Erases and exports one subject's data, and rotates the master key."""
