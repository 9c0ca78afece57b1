"""Video-independent infrastructure: errors, logging, concurrency and loader workers."""
