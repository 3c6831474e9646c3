"""Radiomic features: the regions to measure, the feature sets and their tables."""
