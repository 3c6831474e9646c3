"""Errors, files, tables, caching and parallel maps: what every other package builds on."""
