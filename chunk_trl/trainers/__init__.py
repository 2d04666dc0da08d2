"""The chunk-update mixin, the trainers built on it, and the run report."""
