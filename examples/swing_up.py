"""Runs an exported pendulum policy with torch alone: `python examples/swing_up.py policy.torchscript.pt`."""

import math
import sys

import torch

policy = torch.jit.load(sys.argv[1])

# Gymnasium's Pendulum-v1, starting almost straight down.
angle, speed = 3.0, 0.0
print("seconds  degrees from upright  torque")
for step in range(101):
    torque = policy(torch.tensor([math.cos(angle), math.sin(angle), speed])).item()
    if step % 10 == 0:
        print(f"{step * 0.05:7.1f}  {math.degrees(math.remainder(angle, math.tau)):20.1f}  {torque:6.2f}")
    speed = max(-8.0, min(8.0, speed + (15 * math.sin(angle) + 3 * torque) * 0.05))
    angle += speed * 0.05

upright = abs(math.remainder(angle, math.tau)) < 0.25
print("The pendulum is upright." if upright else "The pendulum has fallen.")
sys.exit(not upright)
