"""The build hook of the wheel. Nothing imports this package at run time."""
