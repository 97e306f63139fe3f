"""Replays: choosing their events, planning and launching."""
