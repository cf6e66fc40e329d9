"""Pure functions that assign a model's layers to devices."""
