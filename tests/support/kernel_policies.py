"""The policies that between them reach every kernel of the C, for the builds with each compiler and chip."""

from tests.support.c_builds import every_op, tuned, typical
from tests.support.convolutions import convolutions
from tests.support.row_kernels import row_kernels

POLICIES = {make.__name__: make for make in (every_op, typical, tuned, row_kernels, convolutions)}
