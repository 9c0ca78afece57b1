"""The Python API: one function per subcommand, in separate modules to keep imports minimal."""
