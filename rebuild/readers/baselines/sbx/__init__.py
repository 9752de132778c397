"""SBX: the policy object, with its Flax modules and their parameters, is one pickle in `data`."""
