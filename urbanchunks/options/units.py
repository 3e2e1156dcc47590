"""The units that options accept."""

from typing import Literal

type ZUnit = Literal["m", "dm", "cm", "mm", "km", "ft", "us-ft"]
