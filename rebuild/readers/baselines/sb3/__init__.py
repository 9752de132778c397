"""Stable-Baselines3 and sb3-contrib: the classes and settings are in `data`, the weights in `policy.pth`."""

from rebuild.readers.baselines.sb3.policies import read_network

__all__ = ["read_network"]
