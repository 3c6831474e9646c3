"""The config as pydantic models. This package imports no scientific library."""
