"""The shapes that every layer shares: definitions, events, records, settings and errors."""
