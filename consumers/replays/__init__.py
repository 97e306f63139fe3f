"""Running the replays that operators start."""
