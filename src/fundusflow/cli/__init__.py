"""The `fundusflow` command: a thin layer over the workflow's rules and steps."""
