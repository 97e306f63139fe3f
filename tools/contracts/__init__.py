"""What a reply must look like before anyone relies on it."""
