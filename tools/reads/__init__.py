"""Calls that change nothing, and may be repeated."""
