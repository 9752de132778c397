"""Caps on what a file may ask of us, all far above real checkpoints."""

MEMBER_BYTES = 2 << 30
"""One file or zip member that is read whole."""

ZIP_MEMBERS = 100_000

ZIP_RATIO = 100
ZIP_RATIO_FROM_BYTES = 32 << 20
"""A member larger than this may not be compressed more than ZIP_RATIO times."""

ZIP_NESTING = 2
"""Zips around the checkpoint's own zip."""

PICKLE_OPCODES = 1_500_000
NESTING = 64
"""Depth of any structure that is walked: modules, wrappers, parameter trees."""

DESCRIPTOR_BYTES = 32 << 20
NODES = 20_000
RANK = 8

TENSOR_ELEMENTS = 1 << 28
"""One stored tensor."""

VALUE_ELEMENTS = 1 << 24
"""One input, one computed value for one sample, or one tensor that a file expands from less data."""
