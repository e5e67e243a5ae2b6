"""Temperatures and resets, from a fake sysfs tree and a fake `dmesg`."""

from types import SimpleNamespace

import pytest
import torch

from tritonkern.runtime import discovery
from tritonkern.validation.health import Health, TooHotError

GPU = torch.device("cuda", 0)


@pytest.fixture
def sensors(tmp_path, monkeypatch):
    address = SimpleNamespace(pci_domain_id=0, pci_bus_id=0xC3, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: address)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(discovery, "ROOT", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    folder = tmp_path / "sys/bus/pci/devices/0000:c3:00.0/hwmon/hwmon4"
    folder.mkdir(parents=True)
    return folder


def test_stops_when_the_hottest_sensor_reaches_the_limit(sensors):
    health = Health(GPU, 90)
    (sensors / "temp1_input").write_text("61000\n")
    (sensors / "temp3_input").write_text("")
    for junction in 89000, 70000:
        (sensors / "temp2_input").write_text(f"{junction}\n")
        health.watch()
    assert health.hottest == 89
    (sensors / "temp2_input").write_text("90000\n")
    with pytest.raises(TooHotError, match="at 90 C"):
        health.watch()


@pytest.fixture
def log(sensors, tmp_path):
    def write(*lines, status=0):
        (tmp_path / "dmesg").write_text(f"#!/bin/sh\necho '{chr(10).join(lines)}'\nexit {status}\n")
        (tmp_path / "dmesg").chmod(0o755)

    return write


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("amdgpu 0000:c3:00.0: amdgpu: [gfxhub] page fault (src_id:0 ring:153 vmid:8 pasid:32770)", 1),
        ("amdgpu 0000:c3:00.0: amdgpu: [gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:3)", 1),
        ("amdgpu 0000:c3:00.0: amdgpu: MES failed to respond to msg=REMOVE_QUEUE", 1),
        ("amdgpu 0000:c3:00.0: amdgpu: MES(1) failed to respond to msg=INVALIDATE_TLBS", 1),
        ("[drm:mes_v11_0_submit_pkt_and_poll_completion [amdgpu]] *ERROR* MES failed to response msg=2", 1),
        ("amdgpu 0000:c3:00.0: ring comp_1.0.1 timeout, signaled seq=12049, emitted seq=12050", 1),
        ("amdgpu: qcm fence wait loop timeout expired", 1),
        ("amdgpu 0000:c3:00.0: amdgpu: 2 uncorrectable hardware errors detected in umc block", 1),
        ("amdgpu 0000:c3:00.0: amdgpu: 0 uncorrectable hardware errors detected in umc block", 0),
        ("amdgpu 0000:c4:00.0: amdgpu: [gfxhub] page fault (src_id:0 ring:153 vmid:8 pasid:32770)", 0),
        ("amdgpu 0000:c3:00.0: amdgpu: ring comp_1.0.1 uses VM inv eng 8 on hub 0", 0),
        ("BUG: unable to handle page fault for address: ffff9d3c", 0),
    ],
)
def test_faults_count_too(log, line, count):
    log(f"[1.0] {line}")
    health = Health(GPU)
    log(f"[1.0] {line}", f"[2.0] {line}")
    assert health.resets() == count


def test_counts_this_gpus_new_resets(log):
    old, new = (f"[{time}] amdgpu 0000:c3:00.0: amdgpu: GPU reset begin!" for time in (1.0, 2.0))
    log(old)
    health = Health(GPU)
    assert health.resets() == 0
    log(old, new, new.replace("c3", "c4"), "[3.0] amdgpu 0000:c3:00.0: amdgpu: GPU reset(2) succeeded!")
    assert health.resets() == 1
    log(status=1)
    assert health.resets() is None


def test_what_cannot_be_read_is_unknown(sensors):
    health = Health(GPU, 1)
    health.watch()
    assert (health.hottest, health.resets()) == (None, None)
