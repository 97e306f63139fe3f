"""Rebuilds a lost Redis from the agents' topics."""
