"""Angiographic phases: fixed time windows, and phase boundaries calibrated from the data."""
