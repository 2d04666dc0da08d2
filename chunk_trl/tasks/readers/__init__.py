"""From a task's files to its rows and splits."""
