"""Replays: choosing their events, planning, launching, and rebuilding a lost Redis."""
