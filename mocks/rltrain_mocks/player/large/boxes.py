"""Collisions and ray casts among axis-aligned boxes on a floor, for all areas at once.

Boxes are given by `centers` [areas, boxes, 2] and `halves` [boxes, 2], which are half their widths.
"""

import numpy as np

AWAY = 1e4  # the coordinate of a box that is not in play
SKIN = 1e-6  # the gap that a collision leaves


def walls(half_x: float, half_y: float) -> list[tuple[float, float, float, float]]:
    """Return the center and half widths of four walls around a floor."""
    sides = [(sign * (half_x + 1), 0.0, 1.0, half_y + 2) for sign in (-1, 1)]
    return sides + [(0.0, sign * (half_y + 1), half_x + 2, 1.0) for sign in (-1, 1)]


def gaps(offsets: np.ndarray, halves: np.ndarray, axis: int, signs: np.ndarray) -> np.ndarray:
    """Return how far a point can move along `axis` before it meets each box, or infinity. `offsets` are from it."""
    ahead = offsets[..., axis] * signs[:, None]
    is_in_line = np.abs(offsets[..., 1 - axis]) < halves[:, 1 - axis]
    return np.where(is_in_line & (ahead > 0), ahead - halves[:, axis] - SKIN, np.inf)


def ray_distances(offsets: np.ndarray, halves: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return [areas, rays, boxes]: where each ray enters each box, or infinity. A ray that starts inside misses."""
    entries, exits = [], []
    for axis, direction in enumerate((np.cos(angles), np.sin(angles))):
        inverse = 1 / np.where(direction == 0, 1e-12, direction)[..., None]
        middle = offsets[:, None, :, axis] * inverse
        depth = halves[:, axis] * np.abs(inverse)
        entries.append(middle - depth)
        exits.append(middle + depth)
    entry = np.maximum(*entries)
    return np.where((entry >= 0) & (entry <= np.minimum(*exits)), entry, np.inf)
