"""Webhooks, job callbacks and streams."""
