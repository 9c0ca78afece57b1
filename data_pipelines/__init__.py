"""Host-side data loading for vidjax: reads files and produces NumPy batches."""
