"""The audit: its null, its test, its result, and that result in words and as a page."""
