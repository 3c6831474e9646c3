"""Frozen copies of the results. The command imports it, so it needs no scientific library."""
