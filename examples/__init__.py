"""Examples of the parts that a user can supply. docs/extending.md explains each kind."""
