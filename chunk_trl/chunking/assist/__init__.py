"""The assists, which train the resting weights that a backward pass crosses."""
