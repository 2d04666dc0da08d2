"""The output folder of a run, and the inputs that it must neither replace nor lose track of."""
