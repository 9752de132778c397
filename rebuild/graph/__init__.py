"""The neutral computation between readers and writers: ordered nodes over one sample."""
