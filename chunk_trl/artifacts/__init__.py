"""From a finished run to the Hub: merge, prove by inference that the model works, and only then push."""
