"""Where sessions are kept. `interface` says what a store does, and `opening` picks one."""
