"""Corrections by features, and the search for segments of them in which a model is wrong."""
