"""A robot's controller: all that lies between its sensors, the network and its motors."""
