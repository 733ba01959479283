"""oneDNN's static int8 scheme, as data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rnnprims.runtime import arrays, options
from rnnprims.runtime.hints import WeightsInput

# The types of the initial h, x, the final h and y. x is always u8.
CONFIGS = ("u8u8u8u8", "u8u8u8f32", "f32u8f32u8", "f32u8f32f32")
U8_MIDPOINT = 128  # the integer kernels subtract it from a uint8 value, which gives an int8
_SMALLEST, _LARGEST = 1e-18, 1e18  # of a scale: products and reciprocals stay normal in float32


@dataclass(frozen=True, init=False)
class Quantization:
    """Fixed scales for int8 inference, as in oneDNN. Scales multiply:

        quantized value = clamp(round(value * data_scale + data_shift), 0, 255)
        quantized weight = clamp(round(weight * weights_scale), -128, 127)

    Args:
        config: the types of the initial h, x, the final h and y: "u8u8u8u8", "u8u8u8f32",
            "f32u8f32u8" or "f32u8f32f32". c is always float32.
        data_scale, data_shift: one pair for x and h, in all layers and directions.
        weights_scales: one number, or one for each gate and unit, as (G, H) or flat.
    """

    config: str
    data_scale: float
    data_shift: float
    weights_scales: tuple[float, ...]

    def __init__(
        self, config: str, data_scale: float, data_shift: float, weights_scales: ArrayLike
    ) -> None:
        scales = arrays.convert("weights_scales", weights_scales, np.dtype(np.float32))
        if scales.size > 1 and scales.shape[:-1] not in ((), (3,), (4,)):
            raise ValueError(f"weights_scales: expected shape (G, H) or flat, found {scales.shape}")
        options.settle(
            self,
            config=options.choice("config", config, CONFIGS),
            data_scale=_single(options.real("data_scale", data_scale, _SMALLEST, _LARGEST)),
            data_shift=_single(options.real("data_shift", data_shift, -(2**16), 2**16)),
            weights_scales=tuple(
                options.real("weights_scales", scale, _SMALLEST, _LARGEST)
                for scale in scales.ravel().tolist()
            ),
        )

    @classmethod
    def from_samples(
        cls, samples: Iterable[ArrayLike], weights: WeightsInput, config: str = "u8u8u8u8"
    ) -> Quantization:
        """Scales that cover these batches of x, an h within [-1, 1], and these plain weights.

        The shift is whole, so that 0 stays exact. Each gate and unit gets its own scale. A batch
        may have any shape, such as (T, N, C).
        """
        ranges = [_range("samples", batch) for batch in samples]
        if not ranges:
            raise ValueError("samples: expected at least one batch, found none")
        low, high = min(-1.0, *(r[0] for r in ranges)), max(1.0, *(r[1] for r in ranges))
        scale = 254 / (high - low)  # one level is left for rounding the shift
        try:
            stacked = np.concatenate([cell[key] for cell in weights for key in ("layer", "iter")])
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise ValueError(f"weights: expected a network's plain weights: {error!r}") from None
        _range("weights", stacked)
        largest = np.maximum(np.abs(stacked).max(axis=0).astype(np.float64), 127 / _LARGEST)
        return cls(config, scale, np.ceil(-low * scale), 127 / largest)

    @property
    def state_dtype(self) -> str:
        """That of the initial and the final h: "uint8" or "float32"."""
        return "uint8" if self.config.startswith("u8") else "float32"

    @property
    def output_dtype(self) -> str:
        """That of y: "uint8" or "float32"."""
        return "uint8" if self.config.endswith("u8") else "float32"

    def encode(self, values: ArrayLike) -> np.ndarray:
        """Real values of any shape, such as an x, quantized to uint8."""
        values = arrays.convert("values", values, np.dtype(np.float32))
        if np.isnan(values).any():
            raise ValueError("values: expected numbers, found NaN, which cannot be quantized")
        with np.errstate(over="ignore"):
            scaled = values * np.float32(self.data_scale) + np.float32(self.data_shift)
        return np.clip(np.rint(scaled), 0, 255).astype(np.uint8)

    def decode(self, codes: ArrayLike) -> np.ndarray:
        """Quantized values of any shape, such as a y, as real ones in float32."""
        codes = arrays.integers("codes", codes, 0, 255).astype(np.float32)
        return (codes - np.float32(self.data_shift)) / np.float32(self.data_scale)

    def __repr__(self) -> str:
        scales = self.weights_scales
        shown = scales[0] if len(scales) == 1 else f"<{len(scales)} scales>"
        return f"Quantization({self.config!r}, {self.data_scale}, {self.data_shift}, {shown})"


def _single(value: float) -> float:
    return float(np.float32(value))


def _range(name: str, values: Any) -> tuple[float, float]:
    values = arrays.convert(name, values, np.dtype(np.float32))
    if not np.isfinite(values).all():
        raise ValueError(f"{name}: expected finite numbers, found NaN or infinity")
    return float(values.min(initial=0)), float(values.max(initial=0))
