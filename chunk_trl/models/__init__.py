"""What is known of a model, however it is trained."""
