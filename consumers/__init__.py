"""The worker: group membership, dispatch by key, offsets and wake-ups."""
