"""Agents that are a Python function."""
