"""Made-up RDMA cards, with as much of sysfs as libibverbs reads to list them."""

_PCI_IDS = {"mlx5_core": (0x15B3, 0x101B), "efa": (0x1D0F, 0xEFA0), "bnxt_en": (0x14E4, 0x1750)}


def write_cards(folder, **drivers):
    """Writes `sys` for /sys, and `infiniband` for /dev/infiniband."""

    def write(path, text):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"{text}\n")

    write("sys/class/infiniband_verbs/abi_version", 6)
    for number, (name, driver) in enumerate(drivers.items()):
        verbs, card = f"sys/class/infiniband_verbs/uverbs{number}", f"sys/class/infiniband/{name}"
        vendor, model = _PCI_IDS[driver]
        write(f"infiniband/uverbs{number}", "")
        write(f"{verbs}/ibdev", name)
        write(f"{verbs}/abi_version", 1)
        write(f"{verbs}/dev", f"231:{192 + number}")
        write(f"{card}/node_type", "1: CA")
        write(f"{card}/device/modalias", f"pci:v{vendor:08X}d{model:08X}sv00000000sd00000000bc02sc00i00")
        write(f"sys/bus/pci/drivers/{driver}/uevent", "")
        (folder / card / "device/driver").symlink_to(folder / "sys/bus/pci/drivers" / driver)
        (folder / verbs / "device").symlink_to(folder / card / "device")
