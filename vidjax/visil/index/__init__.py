"""The on-disk search index: ingestion, updates and queries."""
