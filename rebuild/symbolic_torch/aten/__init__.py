"""ATen's ops over values. A trace is lowered by these rules, and `functions` is built on them.

A rule takes the op's own arguments, with values for tensors, and gives the right elements in the right order.
Its caller sets the type and, except after a layer, the shape.
"""

from rebuild.symbolic_torch.aten import layers, layout, pointwise, reductions

RULES = {**pointwise.RULES, **reductions.RULES, **layout.RULES, **layers.RULES}
