"""Runs an agent on saved cases, with a real model and no other service."""
