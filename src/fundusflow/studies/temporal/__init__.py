"""The temporal study: whether a whole angiogram sequence is graded better than one frame."""
