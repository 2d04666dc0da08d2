"""The chunk engine: partition, schedule, slice gradients and state stores."""
