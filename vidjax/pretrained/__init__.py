"""Downloads, reads and converts weights that other frameworks trained."""
