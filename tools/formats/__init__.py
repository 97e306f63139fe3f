"""Reads and writes records in a company's own formats, with its schema registry."""
