"""A page that shows what is inside a session, and what the model gets of it."""
