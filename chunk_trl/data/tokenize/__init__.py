"""From a sample to tokens and labels."""
