"""Calibration errors and reliability curves, each defined once."""
