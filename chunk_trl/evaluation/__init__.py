"""Ask a finished model: in a conversation, or beside its base on held-out rows."""
