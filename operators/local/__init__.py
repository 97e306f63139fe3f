"""Real Kafka and Redis on loopback, without Docker or root."""
