"""The recipes: scripts to run and to copy. An install holds them as `chunk_trl.recipes`."""
