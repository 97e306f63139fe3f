"""Durable steps: how a task's code runs on its journal."""
