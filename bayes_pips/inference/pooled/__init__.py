"""The model for logs: cells borrow from their neighbours, and the log says how much.

`model.py` states it in NumPyro. Its Gibbs sampler is NumPy, as each log has a shape of its own and would compile anew.
"""
