"""Stand-ins for the vendors' libraries and the PCI bus. Put this folder on a process's path to use the first."""


def write_pci_bus(root, functions):
    """`functions` maps an address to its vendor, device, subsystem and class numbers."""
    root.mkdir(parents=True, exist_ok=True)
    for address, numbers in functions.items():
        (root / address).mkdir()
        for name, number in zip(("vendor", "device", "subsystem_device", "class"), numbers, strict=True):
            (root / address / name).write_text(f"{number:#06x}\n")
    return root


def tpu_chips(count, device=0x63, subsystem=0):
    return {f"0000:00:{4 + chip:02x}.0": (0x1AE0, device, subsystem, 0xFF0000) for chip in range(count)}
