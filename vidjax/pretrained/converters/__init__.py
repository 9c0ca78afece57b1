"""Maps parameter names and axis orders between frameworks."""
