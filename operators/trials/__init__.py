"""Runs of one event with no servers: try, simulate, rehearse and drill."""
