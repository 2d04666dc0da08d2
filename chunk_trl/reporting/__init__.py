"""All that tells the user how a run went."""
