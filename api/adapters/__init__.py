"""turnkeep inside agent frameworks. Each module here imports only its own framework."""
