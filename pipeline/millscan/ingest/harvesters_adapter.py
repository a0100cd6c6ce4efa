"""The adapter for the only private harvesters API that is used: its list of GenTL interfaces."""

from typing import Any


def refresh_devices(harvester: Any) -> list[str]:
    """Re-enumerate the devices of `harvester`, and return their serial numbers in device order.

    `Harvester.update` also re-enumerates, but it closes the cameras that are still open.
    """
    from harvesters.core import DeviceInfo

    if not harvester._ifaces:
        harvester.update()
    for interface in harvester._ifaces:
        interface.module.update_device_info_list(harvester.timeout_for_update)
    harvester.device_info_list[:] = [
        DeviceInfo(module=device, parent=interface)
        for interface in harvester._ifaces
        for device in interface.module.device_info_list
    ]
    return [device.serial_number for device in harvester.device_info_list]
