"""The data and metrics of the task recipes: classification, spans, tags, generation and prompted tasks.

files → rows → examples → features, and back from a model's outputs to predictions and scores. Each kind of task is
one `Task`; `prepare` takes any of them through those steps.
"""
