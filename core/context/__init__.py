"""The rules of what a model is sent. Start with `window`, which has the theory.

`cut` decides where a context starts, `fit` what it holds, and `shorten` makes things smaller when they must be.
"""
