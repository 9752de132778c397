"""Stable-Baselines3 and sb3-contrib: the classes and settings are in `data`, the weights in `policy.pth`."""
