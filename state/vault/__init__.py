"""Encryption at rest, and the record of erasures."""
