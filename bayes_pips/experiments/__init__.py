"""The compiled loop that runs agents on an MDP."""
