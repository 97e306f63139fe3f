"""Everything that talks to Redis. The scripts are in `state/lua/`."""
