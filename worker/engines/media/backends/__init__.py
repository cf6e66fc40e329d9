"""The backends that ship as optional extras. Each runs in a process of its own."""
