"""What the rules run, a module each: read files, call functions, write files."""
