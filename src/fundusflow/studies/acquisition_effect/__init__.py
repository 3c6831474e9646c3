"""Whether the phase, or another acquisition factor, changes how accurately a model grades."""
