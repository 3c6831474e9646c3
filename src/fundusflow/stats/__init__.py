"""Statistics on tables. The only package that imports rpy2."""
