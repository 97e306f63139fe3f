"""The way to an outside service: credentials, quotas, retries and HTTP."""
