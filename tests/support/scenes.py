"""Scenes whose physics can be worked out by hand, and controllers with a constant action for them."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from rebuild import Policy
from rebuild.compose import layers
from rebuild.controller.description import Controller, Group, Selection, Target, Term
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import concat
from tests.support.graphs import bundle_of

MOTORS = '<motor joint="a"/><motor joint="b"/>'
SERVOS = '<position joint="a" kp="200" kv="30"/><position joint="b" kp="200" kv="30"/>'
FLOOR = '<geom type="plane" size="0 0 1"/>'


def scene(bodies, actuators, timestep=0.005):
    return f"""<mujoco><option timestep="{timestep}" gravity="0 0 -10"/>
      <worldbody>{bodies}</worldbody><actuator>{actuators}</actuator></mujoco>"""


def lifts(actuators=MOTORS, names="ab", **settings):
    """A fixed base with weights of 10 N on vertical slides. Each sags by 10 / stiffness."""
    weight = (
        '<body><joint name="{}" type="slide"/><geom size="0.1" mass="1" contype="0" conaffinity="0"/></body>'
    )
    return scene(f"<body>{''.join(map(weight.format, names))}</body>", actuators, **settings)


def stool(before=FLOOR, height=2, actuators=SERVOS, seat=0.02, **settings):
    """A free seat, 0.5 above a wide foot. Joint `a` draws the foot up, and `b` pushes a weight forward."""
    robot = f"""<body name="seat" pos="0 0 {height}"><freejoint/>
      <geom type="box" size="0.1 0.1 {seat}" mass="1"/>
      <body pos="0 0 -0.48"><joint name="a" type="slide"/>
        <geom type="box" size="0.2 0.2 0.02" mass="0.5"/></body>
      <body><joint name="b" type="slide" axis="1 0 0"/>
        <geom size="0.01" mass="0.5" contype="0" conaffinity="0"/></body></body>"""
    return scene(before + robot, actuators, **settings)


def constant(action=(0, 0), types=None, driven=None, inputs=None, **changes):
    """A policy whose controller reads the motors `a` and `b`, and drives them unless told otherwise."""
    driven = range(len(action)) if driven is None else driven
    targets = zip(driven, types or ["position"] * len(action), strict=True)
    controller = Controller(period=0.02, motors=("a", "b"))
    controller = structs.replace(
        controller, **({"stiffness": (100.0, 100.0), "damping": (20.0, 20.0)} | changes)
    )
    read = Selection(motors=controller.joint_motors or tuple(range(len(controller.motors))))
    controller = structs.replace(
        controller,
        observation=(Group(name="policy", terms=(Term(name="joint_pos", kind="joint_pos", joints=read),)),),
        targets=tuple(Target(motor=motor, type=type) for motor, type in targets),
    )
    builder, sizes = Builder(), {"joint_pos": len(controller.motors)} | (inputs or {})
    x = concat([builder.observation("float32", (size,), ports.Box(), key=key) for key, size in sizes.items()])
    y = layers.linear(x, np.zeros((len(action), x.size), np.float32), np.float32(action))
    return Policy(replace(bundle_of(builder.finish(y, ports.Box())), controller=controller))
