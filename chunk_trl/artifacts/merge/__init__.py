"""An adapter and its base in, a plain transformers model out."""
