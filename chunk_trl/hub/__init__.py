"""From a checked folder to one commit on the Hub."""
