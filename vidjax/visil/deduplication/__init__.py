"""Groups an index's videos into duplicates, and ranks them by quality."""
