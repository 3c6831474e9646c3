"""A project on disk: loading its config, checking its inputs, and proposing a config for it."""
