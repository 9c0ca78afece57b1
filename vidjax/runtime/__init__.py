"""Process-level support: backend defaults, memory allocation, signals and exit statuses."""
