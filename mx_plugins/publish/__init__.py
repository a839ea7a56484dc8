"""The publication core, shared by both engines and the plain API."""
