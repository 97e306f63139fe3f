"""What travels on Kafka: records, events, task IDs and the messages that we publish."""
