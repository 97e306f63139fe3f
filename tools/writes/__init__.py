"""Calls that change something, and must happen once."""
