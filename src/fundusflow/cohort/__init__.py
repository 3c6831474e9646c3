"""Sheets, layouts, grading scales, the audit and splits."""
