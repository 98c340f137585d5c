"""Opening a device. Importing this module doesn't import torch."""

from typing import TYPE_CHECKING

from trouper.devices.settings import DeviceSettings

if TYPE_CHECKING:
    from trouper.devices.base import Device


def open_device(settings: DeviceSettings) -> "Device":
    from trouper.devices.base import Device
    from trouper.devices.cuda import Cuda

    return Cuda(settings) if settings.name == "cuda" else Device()
