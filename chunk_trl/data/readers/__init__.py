"""From a file's bytes to records, a module for each format."""
