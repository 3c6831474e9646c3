"""A package for each kind of study: its analyses, tables and figures."""
