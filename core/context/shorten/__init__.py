"""Making something take fewer tokens: a text, an overview, the parts of a Step, or the middle of a very long one."""
