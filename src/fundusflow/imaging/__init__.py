"""Pixels: decoding, the retina's geometry, burned-in text, and network inputs."""
