"""From a record's columns to a sample: what the row means."""
