"""Conversion between coordinates and positions in kilometers from the user's first location."""

import math

import numpy as np

from ....models.core.batch import ModelInput
from ....models.core.dtypes import Record
from ....models.core.jit import inline

KM_PER_DEGREE = 111.2
_MIN_LONGITUDE_SCALE = 1e-9  # Prevents a division by zero at the poles.


@inline
def set_location(user: Record, message: Record, model_input: ModelInput) -> None:
    """Set the position of `model_input` to that of `message`, or to the last one of `user` if it has none."""
    model_input.east_km = user.east_km
    model_input.north_km = user.north_km
    model_input.has_location = user.has_location
    if user.has_location and not np.isnan(message.lat):
        east_degrees = (message.lon - user.origin_lon + 180) % 360 - 180
        model_input.east_km = KM_PER_DEGREE * east_degrees * np.cos(np.radians(user.origin_lat))
        model_input.north_km = KM_PER_DEGREE * (message.lat - user.origin_lat)


def get_coordinates(entry: Record, user: Record) -> tuple[float, float] | tuple[None, None]:
    """Return the latitude and longitude of a history `entry` of `user`, or two Nones if it has no location."""
    if math.isnan(entry["east_km"]):
        return None, None
    longitude_scale = max(math.cos(math.radians(user["origin_lat"])), _MIN_LONGITUDE_SCALE)
    east_degrees = float(entry["east_km"]) / KM_PER_DEGREE / longitude_scale
    latitude = float(user["origin_lat"]) + float(entry["north_km"]) / KM_PER_DEGREE
    longitude = (float(user["origin_lon"]) + east_degrees + 180) % 360 - 180
    return min(max(latitude, -90), 90), longitude
