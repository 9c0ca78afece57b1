"""The interfaces through which shared code calls methods, evaluators and model families."""
