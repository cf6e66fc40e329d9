"""Lists, estimates, downloads and removes models, for the commands and for their routes."""
