"""What is in flight: journals, ownership, key order and timers, kept in Redis."""
