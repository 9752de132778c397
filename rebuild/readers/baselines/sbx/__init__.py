"""SBX: the policy object, with its Flax modules and their parameters, is one pickle in `data`."""

from rebuild.readers.baselines.sbx.policies import read_network

__all__ = ["read_network"]
