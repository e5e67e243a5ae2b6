import os
from types import SimpleNamespace

import pytest
import torch

from tritonkern.runtime import discovery
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.discovery import choose_device, choose_devices, free_bytes, memory_advice, wider_choices
from tritonkern.runtime.errors import DeviceError

GIB = 1 << 30
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
NODES, PCI = "sys/class/kfd/kfd/topology/nodes", "sys/bus/pci/devices/0000:c5:00.0"


class Machine:
    """A fake /sys, /proc and /dev, and a torch that sees what it is told."""

    def __init__(self, root, monkeypatch):
        self.root, self.patch = root, monkeypatch.setattr
        self.patch(discovery, "ROOT", root)
        for name in discovery.VISIBILITY_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        self.build(hip="7.1")
        self.cuda(is_available=False)

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def build(self, hip=None, cuda=None):
        self.patch(torch.version, "hip", hip)
        self.patch(torch.version, "cuda", cuda)

    def cuda(self, **answers):
        for name, answer in answers.items():
            self.patch(torch.cuda, name, lambda *_, answer=answer: answer)

    def plug(self, vendor="0x1002", kind="0x038000"):
        self.write(f"{PCI}/vendor", vendor)
        self.write(f"{PCI}/class", kind)

    def drive(self, version=110501, more=""):
        self.write(f"{NODES}/0/properties", "simd_count 0\ngfx_target_version 0")
        self.write(f"{NODES}/1/properties", f"simd_count 80\ngfx_target_version {version}\ndrm_render_minor 129{more}")
        self.write("dev/kfd")
        self.write("dev/dri/renderD129")

    def show(self, *arches, built=("gfx90a:xnack-", "gfx1151")):
        self.cuda(is_available=True, device_count=len(arches), current_device=0, get_arch_list=built)
        self.cuda(
            get_device_properties=SimpleNamespace(is_integrated=0, pci_domain_id=0, pci_bus_id=0xC5, pci_device_id=0)
        )
        self.patch(discovery, "device_props", lambda gpu: KNOWN_DEVICES[arches[gpu.index]])
        self.patch(torch, "ones", lambda *_, device: None)

    def memory(self, host, available, vram=0, gtt=0, gtt_used=0, hip=(0, 0)):
        """In GiB. `hip` is what HIP calls free and total. Torch has 2 GiB cached."""
        self.write("proc/meminfo", f"MemTotal: {host << 20} kB\nMemFree: 1 kB\nMemAvailable: {available << 20} kB")
        for name, size in {"vram_total": vram, "gtt_total": gtt, "gtt_used": gtt_used}.items():
            self.write(f"{PCI}/mem_info_{name}", int(size * GIB))
        self.cuda(mem_get_info=[int(size * GIB) for size in hip], memory_reserved=3 * GIB, memory_allocated=GIB)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def assert_refused(message):
    for wanted in (None, "cuda"):
        with pytest.raises(DeviceError, match=f"{message}.*--device cpu"):
            choose_device(wanted)
    assert choose_device("cpu") == CPU


def test_the_real_device(device):
    assert choose_device(device) == device
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < free_bytes(device) <= (total if device == CPU else torch.cuda.mem_get_info(device)[1])
    assert "smaller quant" in memory_advice(device)


@pytest.mark.parametrize("pci", [("0x8086", "0x030000"), ("0x1002", "0x040300")], ids=["other-vendor", "audio"])
def test_no_amd_gpu(machine, pci):
    machine.plug(*pci)
    machine.write(f"{NODES}/0/properties", "simd_count 0")
    assert choose_device() == CPU
    with pytest.raises(DeviceError, match="there is no cuda:0"):
        choose_device(0)


@pytest.mark.parametrize(
    ("cuda", "version", "message"), [("12.8", 90010, "gfx90a.*CUDA build"), (None, 110501, "gfx1151.*CPU build")]
)
def test_the_wrong_torch(machine, cuda, version, message):
    machine.drive(version)
    machine.build(cuda=cuda)
    assert_refused(f"{message}.*install a ROCm build")


def test_no_driver(machine):
    machine.plug()
    assert_refused("modprobe amdgpu")


@pytest.mark.parametrize("name", ["dev/kfd", "dev/dri/renderD129"])
def test_device_files(machine, name):
    machine.drive()
    machine.patch(os, "access", lambda path, mode: path != machine.root / name)
    assert_refused(f"no permission to use /{name}.*usermod")
    (machine.root / name).unlink()
    assert_refused(f"/{name} is missing.*--device /dev/kfd")


def test_a_gpu_that_rocm_does_not_show(machine, monkeypatch):
    machine.drive()
    assert_refused("ROCm 7.1.*rocminfo")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3")
    assert_refused("HIP_VISIBLE_DEVICES='3'")


def test_an_architecture_missing_from_the_build(machine):
    machine.show("gfx1151", built=["gfx90a", "gfx1100"])
    assert_refused("no code for gfx1151, only for gfx90a gfx1100")
    machine.show("gfx1151", built=["gfx11-generic"])
    assert choose_device() == GPU

    def launch(*_, device):
        raise RuntimeError("HIP error: invalid device function\nFor debugging...")

    machine.patch(torch, "ones", launch)
    assert_refused("cannot run a kernel on gfx1151 .HIP error: invalid device function")


@pytest.mark.parametrize(
    ("arch", "version", "more", "warnings"),
    [("gfx1151", 110501, "", 1), ("gfx1151", 110501, "\ncwsr_size 19185664", 0), ("gfx90a", 90010, "", 0)],
)
def test_a_linux_too_old_for_strix_halo_is_named_first(machine, caplog, arch, version, more, warnings):
    discovery._warn_of_linux.cache_clear()
    machine.drive(version, more)
    machine.show(arch)
    at_allocation = []
    machine.patch(torch, "ones", lambda *_, device: at_allocation.append(caplog.text.count("boot Linux 6.18.4")))
    assert choose_device() == choose_device("cuda") == GPU
    assert at_allocation == [warnings] * 2


def test_several_gpus(machine):
    machine.show("gfx1151", "gfx90a", "gfx90a")
    assert [choose_device(wanted).index for wanted in (None, "cuda", "cuda:2", 1, GPU)] == [1, 0, 2, 1, 0]
    with pytest.raises(DeviceError, match="no cuda:3: torch sees cuda:0, cuda:1, cuda:2"):
        choose_device("cuda:3")
    assert [each.index for each in choose_devices(["cuda:2", "cpu", 1, 1])] == [2, None, 1, 1]


def test_a_split_leaves_out_integrated_gpus_and_then_busy_ones(machine):
    machine.show("gfx1151", "gfx90a", "gfx90a", "gfx90a")
    machine.patch(discovery, "free_bytes", lambda gpu: [0, 9, 1, 60][gpu.index])
    assert [[gpu.index for gpu in gpus] for gpus in wider_choices(choose_device())] == [[1, 2, 3], [1, 3], [3]]
    machine.show("gfx1151", "gfx90a")
    assert not list(wider_choices(choose_device()))


@pytest.mark.parametrize(
    ("wanted", "error"), [("rocm", ValueError), ("mps", ValueError), (-1, ValueError), (1.0, TypeError)]
)
def test_bad_devices(wanted, error):
    with pytest.raises(error, match="device"):
        choose_device(wanted)


@pytest.mark.parametrize(
    ("arch", "memory", "free", "advice"),
    [
        ("gfx90a", {"host": 128, "available": 8, "vram": 64, "gtt": 64, "hip": (60, 64)}, 60, "use the GPU"),
        ("gfx1151", {"host": 127, "available": 120, "vram": 1, "gtt": 63, "hip": (62, 63)}, 62, "pages_limit=29360128"),
        (
            "gfx1151",
            {"host": 127, "available": 90, "vram": 1, "gtt": 63, "gtt_used": 20, "hip": (63, 63)},
            43,
            "112 GiB",
        ),
        ("gfx1151", {"host": 127, "available": 50, "vram": 1, "gtt": 120, "hip": (119, 120)}, 50, "close other"),
        ("gfx1151", {"host": 32, "available": 20, "vram": 96, "gtt": 16, "hip": (95, 96)}, 95, "BIOS"),
        ("gfx1151", {"host": 64, "available": 60, "vram": 64, "gtt": 120, "hip": (119, 120)}, 60, "BIOS"),
        ("gfx1151", {"host": 127, "available": 50, "hip": (62, 63)}, 50, "pages_limit"),
        ("gfx1151", {"host": 125, "available": 40, "vram": 0.5, "gtt": 128, "hip": (120, 62.47)}, 40, "pages_limit"),
        ("gfx1151", {"host": 125, "available": 99, "vram": 0.5, "gtt": 128, "hip": (120, 62)}, 62, "pages_limit"),
        ("gfx1151", {"host": 32, "available": 9, "vram": 96, "gtt": 16, "hip": (15, 16)}, 9, "BIOS"),
    ],
    ids=[
        "discrete",
        "default-gtt",
        "gtt-in-use",
        "host-in-use",
        "carve-out",
        "idle-carve-out",
        "no-sysfs",
        "gtt-over-hips-total",
        "free-over-hips-total",
        "always-gtt",
    ],
)
def test_gpu_memory(machine, arch, memory, free, advice):
    machine.show(arch)
    machine.memory(**memory)
    assert free_bytes(GPU) == (free + 2) * GIB
    assert advice in memory_advice(GPU)


def test_host_memory_within_a_container(machine):
    machine.memory(host=64, available=40)
    machine.write("sys/fs/cgroup/memory.max", "max")
    assert free_bytes(CPU) == 40 * GIB
    machine.write("sys/fs/cgroup/memory.max", 8 * GIB)
    machine.write("sys/fs/cgroup/memory.stat", f"anon {GIB}\nfile {6 * GIB}")
    assert free_bytes(CPU) == 7 * GIB
