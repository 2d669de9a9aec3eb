"""The algorithms that fit the heads."""
