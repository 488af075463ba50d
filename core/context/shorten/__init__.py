"""Shortening: making something take fewer tokens, with a notice that says so. What is stored never changes.

`text` shortens a string, and `overview` an overview or a checkpoint. `parts` shares a budget among units and shortens
each of their parts. When even that is too long, `middle` leaves whole parts out.
"""
