"""Stable-Baselines3, sb3-contrib and SBX, running."""
