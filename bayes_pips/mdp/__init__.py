"""The MDP, planning, sufficient statistics and rollouts."""
