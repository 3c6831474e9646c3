"""From retinal images and a sheet of grades to a paper's tables and figures."""

__version__ = "0.1.0"
