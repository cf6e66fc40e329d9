"""Child processes, and the watchdog that distinguishes a hung process from a slow one."""
