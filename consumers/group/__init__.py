"""Membership of the consumer group, and offsets."""
