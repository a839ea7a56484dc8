"""The data plane: memory that peers can read, and NIXL to read it."""
