"""Everything that writes to Kafka or brings outside input in."""
