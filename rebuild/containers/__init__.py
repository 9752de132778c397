"""Zips, folders, pickles and torch files, read as inert data. Nothing here runs or imports what it reads."""
