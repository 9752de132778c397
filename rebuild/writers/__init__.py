"""Writers turn a bundle into a target's files. None knows of any library or algorithm."""
