"""Training steps that have shapes and no data: what they would hold, and what they would compute."""
