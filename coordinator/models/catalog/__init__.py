"""The catalog of servable models and their files."""
