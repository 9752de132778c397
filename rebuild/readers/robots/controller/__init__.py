"""Reads each record of a robot's controller into the one description."""
