"""MDP files, Gymnasium environments and saved results."""
