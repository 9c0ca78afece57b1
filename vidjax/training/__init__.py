"""The trainer that all methods share. It accesses a method only through `Method`."""
