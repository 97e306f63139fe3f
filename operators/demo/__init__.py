"""A support agent that is killed at work, and the ledger that checks it."""
