"""Inputs on which to run a policy, and the rules by which two runs agree."""
