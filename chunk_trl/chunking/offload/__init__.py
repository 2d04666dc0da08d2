"""What waits off the device, and the transfers that move it."""
