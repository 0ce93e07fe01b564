"""Draws synthetic images with visible attributes: one to three shapes of one colour and pattern."""

import itertools
import math
import random
from typing import NamedTuple

from PIL import Image, ImageDraw

COLORS = {
    "red": (226, 54, 54),
    "yellow": (240, 180, 16),
    "green": (34, 168, 84),
    "blue": (42, 118, 232),
    "purple": (158, 62, 214),
}
PATTERNS = ("plain", "striped", "dotted")
SHAPES = ("circle", "square", "triangle", "star")
COUNTS = ("one", "two", "three")

_CANVAS_SIZE = 384  # in pixels; twice the output size, for antialiasing
_SHAPE_RADII = (112, 72, 64)  # in pixels, for one, two and three shapes
# Each polygon vertex's distance from the shape's centre, relative to the shape's radius.
_VERTEX_RADII = {"circle": [0.92] * 48, "square": [1.1] * 4, "triangle": [1.2] * 3, "star": [1.2, 0.58] * 5}


class DrawingClass(NamedTuple):
    """One combination of attribute values, such as "two striped blue stars"."""

    count_name: str
    pattern: str
    color: str
    shape: str

    @property
    def name(self) -> str:
        return " ".join(self) + ("" if self.count_name == "one" else "s")

    @property
    def attributes(self) -> dict[str, str]:
        return {"shape": self.shape, "colour": self.color, "pattern": self.pattern, "count": self.count_name}


DRAWING_CLASSES = [DrawingClass(*values) for values in itertools.product(COUNTS, PATTERNS, COLORS, SHAPES)]


def draw_image(drawing_class: DrawingClass, rng: random.Random) -> Image.Image:
    """Return an RGB image of `drawing_class`, with random position, size, rotation and shade."""
    shape_count = COUNTS.index(drawing_class.count_name) + 1
    vertex_radii = _VERTEX_RADII[drawing_class.shape]
    mask = Image.new("1", (_CANVAS_SIZE, _CANVAS_SIZE))
    start_angle = rng.uniform(0, math.tau)
    for shape_index in range(shape_count):
        offset_angle = start_angle + shape_index * math.tau / shape_count
        offset = rng.uniform(0, 30) if shape_count == 1 else rng.uniform(94, 102)
        x = _CANVAS_SIZE / 2 + offset * math.cos(offset_angle)
        y = _CANVAS_SIZE / 2 + offset * math.sin(offset_angle)
        radius = _SHAPE_RADII[shape_count - 1] * rng.uniform(0.88, 1)
        rotation = rng.uniform(0, math.tau)
        angles = [rotation + index * math.tau / len(vertex_radii) for index in range(len(vertex_radii))]
        vertices = [
            (x + radius * vertex_radius * math.cos(angle), y + radius * vertex_radius * math.sin(angle))
            for vertex_radius, angle in zip(vertex_radii, angles, strict=True)
        ]
        ImageDraw.Draw(mask).polygon(vertices, fill=1)
    image = Image.new("RGB", mask.size, tuple(rng.randint(244, 252) for _ in range(3)))
    image.paste(_draw_texture(drawing_class, rng), mask=mask)
    return image.reduce(2)


def _draw_texture(drawing_class: DrawingClass, rng: random.Random) -> Image.Image:
    """Return a full canvas in the class's colour and pattern."""
    color = tuple(channel + rng.randint(-12, 12) for channel in COLORS[drawing_class.color])
    tint = tuple((channel + 255) // 2 for channel in color)
    texture = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE), color)
    canvas = ImageDraw.Draw(texture)
    if drawing_class.pattern == "striped":
        shear = rng.randint(-_CANVAS_SIZE, _CANVAS_SIZE)
        spacing = round(24 * math.hypot(1, shear / _CANVAS_SIZE))
        for x in range(-_CANVAS_SIZE, 2 * _CANVAS_SIZE, spacing):
            canvas.line((x, -10, x + shear, _CANVAS_SIZE + 10), tint, width=11)
    if drawing_class.pattern == "dotted":
        for row, y in enumerate(range(rng.randrange(20), _CANVAS_SIZE, 22)):
            for x in range(13 * (row % 2), _CANVAS_SIZE, 26):
                canvas.ellipse((x - 6, y - 6, x + 6, y + 6), tint)
    return texture
