"""The gateway that every tool call passes through."""
