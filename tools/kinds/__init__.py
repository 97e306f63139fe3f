"""The far ends of tools. Each makes one attempt and returns the raw reply."""
