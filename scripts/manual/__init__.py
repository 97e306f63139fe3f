"""Generates the reference pages and builds the site. `scripts/docs` runs it."""
