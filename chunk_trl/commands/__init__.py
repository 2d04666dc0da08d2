"""The commands of `chunk-trl` that are not recipes, a file each."""
