"""The rules of what a model is sent: where a context starts, what it holds, and how that is made to fit a budget."""
