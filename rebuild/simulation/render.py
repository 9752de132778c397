"""A program that draws the frames which `picture.draw` describes on its input, side by side in a PNG."""

import json
import sys
from typing import Any

import mujoco
import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

WIDTH, HEIGHT = 200, 240


def main(job: dict[str, Any]) -> None:
    mujoco.set_mju_user_warning(lambda message: print(message, file=sys.stderr))  # And not in a log file.
    model = mujoco.MjModel.from_xml_path(job["scene"])
    model.vis.global_.offwidth, model.vis.global_.offheight, model.vis.global_.fovy = WIDTH, HEIGHT, 30
    data = mujoco.MjData(model)
    camera = mujoco.MjvCamera()
    camera.azimuth, camera.elevation = job["heading"] + 115, -10
    strip = Image.new("RGB", (WIDTH * len(job["frames"]), HEIGHT))
    with mujoco.Renderer(model, HEIGHT, WIDTH) as renderer:
        for place, (time, qpos) in enumerate(job["frames"]):
            data.qpos[:] = qpos
            mujoco.mj_fwdPosition(model, data)
            middle, size = _extent(model, data, job["base"])
            if place == 0:  # From here on the camera only moves along, so that a fall shows as one.
                camera.lookat[2], camera.distance = middle[2], 2.4 * size
            camera.lookat[:2] = middle[:2]
            renderer.update_scene(data, camera)
            frame = Image.fromarray(renderer.render())
            pen = ImageDraw.Draw(frame)
            pen.text(
                (8, 6),
                f"{time:.2f} s",
                "black",
                ImageFont.load_default(13),
                stroke_width=2,
                stroke_fill="white",
            )
            strip.paste(frame, (WIDTH * place, 0))
    stamp = PngImagePlugin.PngInfo()
    stamp.add_text("Software", job["stamp"])
    strip.quantize(256).save(job["target"], "PNG", pnginfo=stamp, optimize=True)


def _extent(model: mujoco.MjModel, data: mujoco.MjData, base: int) -> tuple[Any, float]:
    """The middle and the longest side of a box around the robot."""
    ours = model.body_rootid[model.geom_bodyid] == base
    turns, boxes = data.geom_xmat[ours].reshape(-1, 3, 3), model.geom_aabb[ours, :, None]
    middles = data.geom_xpos[ours] + (turns @ boxes[:, :3])[..., 0]
    reaches = (np.abs(turns) @ boxes[:, 3:])[..., 0]
    low, high = (middles - reaches).min(axis=0), (middles + reaches).max(axis=0)
    return (low + high) / 2, float(np.max((high - low) * [HEIGHT / WIDTH, HEIGHT / WIDTH, 1]))


if __name__ == "__main__":
    main(json.load(sys.stdin))
