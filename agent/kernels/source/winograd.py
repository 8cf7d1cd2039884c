"""Winograd's transforms, between the tiles of feature maps and a matrix for each point of a tile.

`places` has each tile's pixels in the maps, with −1 for those that lie outside. `spare` stands in
for those: it holds zeros where the maps are read, and is scrap where they are written.
"""

from typing import Any

import numpy as np

from glueq.agent.kernels.sizes import WINOGRAD_INPUTS, WINOGRAD_OUTPUTS
from glueq.agent.kernels.source.language import (
    LANES,
    Floats,
    Int,
    Table,
    helper,
    kernel,
    load,
    prefetch,
    store,
    times_matrix,
    unrolled,
    where,
)


@helper
def _pixel(i: int, maps: Floats, places: Table, spare: Floats) -> Floats:
    return spare if places[i] < 0 else maps + places[i]


@helper
def _read_pixel(i: int, pixels: Any, channel: int, floor: float) -> Any:
    value = load(pixels[i] + channel, LANES, LANES)
    return where(value < floor, floor, value)


@helper
def _write_pixel(i: int, pixels: Any, channel: int, values: Any, bias: Any, adds: int) -> None:
    place = pixels[i] + channel
    store(place, values[i] + (load(place, LANES, LANES) if adds else bias), LANES)


@helper
def _read_point(i: int, points: Floats, pitch: int) -> Any:
    return load(points + i * pitch, LANES, LANES)


@helper
def _write_point(i: int, points: Floats, pitch: int, values: Any) -> None:
    store(points + i * pitch, values[i], LANES)


@helper
def _ask_ahead(maps: Floats, places: Table, tile: int, tiles: int, pixels: int) -> None:
    """Prefetch a later tile, since the processor does not foresee a walk by tiles."""
    later = places + min(tile + 2, tiles - 1) * pixels
    for i in range(pixels):
        prefetch(maps + later[i])


def _define_to_points(name: str, matrix: np.ndarray) -> None:
    transform, (points_side, side) = times_matrix(matrix.tolist()), matrix.shape
    find, read = unrolled(side**2, _pixel), unrolled(side**2, _read_pixel)
    write = unrolled(points_side**2, _write_point)

    def to_points(
        points: Floats,
        pitch: Int,
        maps: Floats,
        places: Table,
        tiles: Int,
        channels: Int,
        spare: Floats,
        floor: Floats,
    ) -> None:
        """The maps are read as at least `floor`, which makes a ReLU free."""
        least = floor[0]
        for tile in range(tiles):
            pixels = find(maps, places + tile * side**2, spare)
            for channel in range(0, channels, LANES):
                _ask_ahead(maps + channel, places, tile, tiles, side**2)
                values = transform(read(pixels, channel, least))
                write(points + tile * channels + channel, pitch, values)

    to_points.__name__ = name
    kernel(to_points)


def _define_from_points(name: str, matrix: np.ndarray, adds: bool) -> None:
    transform, (side, points_side) = times_matrix(matrix.tolist()), matrix.shape
    find, write = unrolled(side**2, _pixel), unrolled(side**2, _write_pixel)
    read = unrolled(points_side**2, _read_point)

    def from_points(
        points: Floats,
        pitch: Int,
        maps: Floats,
        places: Table,
        tiles: Int,
        channels: Int,
        spare: Floats,
        biases: Floats,
    ) -> None:
        """The result is added to the biases or, where tiles overlap, to what the maps hold."""
        for tile in range(tiles):
            pixels = find(maps, places + tile * side**2, spare)
            for channel in range(0, channels, LANES):
                _ask_ahead(maps + channel, places, tile, tiles, side**2)
                values = transform(read(points + tile * channels + channel, pitch))
                write(pixels, channel, values, load(biases + channel, LANES, LANES), adds)

    from_points.__name__ = name
    kernel(from_points)


for _taps in WINOGRAD_INPUTS:
    _define_to_points(f"read_inputs_{_taps}", WINOGRAD_INPUTS[_taps])
    _define_from_points(f"write_outputs_{_taps}", WINOGRAD_OUTPUTS[_taps], adds=False)
    _define_to_points(f"read_output_gradients_{_taps}", WINOGRAD_OUTPUTS[_taps].T)
    _define_from_points(f"add_input_gradients_{_taps}", WINOGRAD_INPUTS[_taps].T, adds=True)
