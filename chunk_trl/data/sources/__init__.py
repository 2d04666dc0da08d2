"""From the flags to the files and splits that hold the rows."""
