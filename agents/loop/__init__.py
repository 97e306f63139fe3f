"""Agents that are a model, instructions and tools."""
