"""Converts 8-bit images. Colours are converted as JPEG defines it."""

import numpy as np
from cython import bint, cast, cfunc, exceptval, nogil, pointer
from cython.cimports.diskreplay._native.memory import (
    Bytes,
    Cloned,
    bytes_of,
    int16,
    int32,
    int64,
    length,
    uint8,
)
from cython.cimports.numpy import import_array

from diskreplay.common.types import Array

import_array()


@cfunc
@nogil
@exceptval(check=False)
def _restore(
    planes: Bytes,
    image: Bytes,
    above: Bytes,
    channels: int64,
    height: int64,
    width: int64,
    interleaved: bint,
) -> Cloned:
    green = above + channels // 2 * width
    for y in range(height):
        for channel in range(channels):
            total, line = above + channel * width, planes + (channel * height + y) * width
            for x in range(width):
                total[x] += line[x]
        if interleaved:
            line, blue = image + 3 * y * width, green + width
            for x in range(width):
                line[3 * x], line[3 * x + 1] = above[x] + green[x], green[x]
                line[3 * x + 2] = blue[x] + green[x]
            continue
        for channel in range(channels):
            total, line = above + channel * width, image + (channel * height + y) * width
            mask: uint8 = 0 if total == green else 255
            for x in range(width):
                line[x] = total[x] + (mask & green[x])


def restore(residuals: Array, image: Array, interleaved: bint) -> None:
    """Fill a flat image from the planes that the lossless predictor made of it."""
    channels, height, width = length(residuals, 0), length(residuals, 1), length(residuals, 2)
    scratch = np.zeros(channels * width, np.uint8)
    planes, target, above = bytes_of(residuals), bytes_of(image), bytes_of(scratch)
    with nogil:
        _restore(planes, target, above, channels, height, width, interleaved)


@cfunc
@nogil
@exceptval(check=False)
def _block(lines: Bytes, width: int64, x: int64) -> int32:
    """The sum of two by two pixels."""
    return lines[2 * x] + lines[2 * x + 1] + lines[width + 2 * x] + lines[width + 2 * x + 1]


@cfunc
@nogil
@exceptval(check=False)
def _to_yuv(image: Bytes, planes: Bytes, rgb: Bytes, height: int64, width: int64) -> Cloned:
    grey: int32 = (257 << 17) - 1  # Just under 128.5, so that colours are rounded and stay bytes.
    for y in range(height):
        source, luma, red = image + 3 * y * width, planes + y * width, rgb + y % 2 * width
        green, blue = red + 2 * width, red + 4 * width
        for x in range(width):
            red[x], green[x], blue[x] = source[3 * x], source[3 * x + 1], source[3 * x + 2]
        for x in range(width):
            luma[x] = cast(int32, 19595 * red[x] + 38470 * green[x] + 7471 * blue[x] + 0x8000) >> 16
        blues = planes + height * width + y // 2 * (width // 2)
        reds = blues + height * width // 4
        for x in range(width // 2 if y % 2 else 0):
            r, g = _block(rgb, width, x), _block(rgb + 2 * width, width, x)
            b = _block(rgb + 4 * width, width, x)
            blues[x] = cast(int32, 32768 * b - 11059 * r - 21709 * g + grey) >> 18
            reds[x] = cast(int32, 32768 * r - 27439 * g - 5329 * b + grey) >> 18


def to_yuv(pixels: Array, planes: Array) -> None:
    """Fill the planes of 4:2:0 from RGB with even sides. FFmpeg's result varies by release."""
    height, width = length(pixels, 0), length(pixels, 1)
    scratch = np.empty(6 * pixels.shape[1], np.uint8)
    image, target, rgb = bytes_of(pixels), bytes_of(planes), bytes_of(scratch)
    with nogil:
        _to_yuv(image, target, rgb, height, width)


@cfunc
@nogil
@exceptval(check=False)
def _byte(level: int16) -> uint8:
    zero: int16 = 0
    white: int16 = 255
    return min(max(level, zero), white)


@cfunc
@nogil
@exceptval(check=False)
def _colour_shifts(blues: Bytes, reds: Bytes, shifts: pointer[int16], pairs: int64) -> Cloned:
    """What each channel adds to the luma, in three lines. It is alike for two pixels."""
    green, blue = shifts + 2 * pairs, shifts + 4 * pairs
    for x in range(pairs):
        cb: int32 = blues[x] - 128
        cr: int32 = reds[x] - 128
        shifts[2 * x] = shifts[2 * x + 1] = cast(int32, 91881 * cr + 0x8000) >> 16
        green[2 * x] = green[2 * x + 1] = cast(int32, 0x8000 - 22554 * cb - 46802 * cr) >> 16
        blue[2 * x] = blue[2 * x + 1] = cast(int32, 116130 * cb + 0x8000) >> 16


@cfunc
@nogil
@exceptval(check=False)
def _colour_line(
    luma: Bytes, red: pointer[int16], target: Bytes, width: int64, plane: int64
) -> Cloned:
    """The channels lie `plane` bytes apart or, if that is 0, side by side."""
    line = (width + 1) & -2
    green, blue = red + line, red + 2 * line
    for x in range(0 if plane else width):
        y = luma[x]
        target[3 * x], target[3 * x + 1] = _byte(y + red[x]), _byte(y + green[x])
        target[3 * x + 2] = _byte(y + blue[x])
    for channel in range(3 if plane else 0):
        out, shifts = target + channel * plane, red + channel * line
        for x in range(width):
            out[x] = _byte(luma[x] + shifts[x])


def to_rgb(
    y: Array, u: Array, v: Array, image: Array, height: int64, width: int64, interleaved: bint
) -> None:
    """Fill a flat image from the planes of 4:2:0. FFmpeg needs a copy after it, and rounds down."""
    luma, blues, reds, target = bytes_of(y), bytes_of(u), bytes_of(v), bytes_of(image)
    y_line, u_line, v_line, pairs = length(y, 1), length(u, 1), length(v, 1), (width + 1) // 2
    scratch, plane = np.empty(6 * pairs, np.int16), 0 if interleaved else height * width
    shifts, line = cast(pointer[int16], bytes_of(scratch)), 3 * width if interleaved else width
    with nogil:
        for row in range(height):
            if row % 2 == 0:
                _colour_shifts(blues + row // 2 * u_line, reds + row // 2 * v_line, shifts, pairs)
            _colour_line(luma + row * y_line, shifts, target + row * line, width, plane)
