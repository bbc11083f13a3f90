"""The cluster that the options describe: a file, a named GPU, a profile's machine, or this one."""

import dataclasses
import re

from snugfit import hardware
from snugfit.checkpoints.profile import Profile
from snugfit.errors import SnugfitError
from snugfit.options import File
from snugfit.options.declared import parse_size
from snugfit.options.plan import HardwareFile, PlanOptions
from snugfit.planning.cluster import GPUS, USUAL_SUSTAINED, Cluster, Device, Efficiency, find_gpu
from snugfit.planning.machine import CPU_EFFICIENCY, cpu_device, known_gpu, local_gpus
from snugfit.progress import log

_GIGA, _TERA = 1e9, 1e12
_PCIE, _ETHERNET = 32e9, 12.5e9
_USUAL_NODE = 8
_OF_A_CARD = ("name", "memory", "tflops", "memory_bandwidth")
_LEAST_MEMORY = 10**6


def read_cluster(options: PlanOptions, profile: Profile | None) -> Cluster:
    options.refuse_together("gpus", "nodes")
    given = _read_file(options.hardware) if options.hardware else HardwareFile()
    if options.gpus or options.nodes:
        given = dataclasses.replace(given, gpus=None, nodes=None)
    shared = (each.name for each in dataclasses.fields(given) if each.name != "config")
    flags = {name: value for name in shared if (value := getattr(options, name, None))}
    if options.gpu and (kept := [k for k in _OF_A_CARD if getattr(given, k) and k not in flags]):
        log.warning(
            f"{options.hardware} overrides the {' and '.join(kept)} of --gpu {options.gpu}."
        )
    given = dataclasses.replace(given, **flags)

    devices, per_node = 1, _USUAL_NODE
    if given.gpu or options.hardware:
        device = _described(given)
        _check_profile(device, profile)
    elif profile:
        device = _profiled(profile)
        if not device.is_cpu:
            options.warn_of_unused(["device"], "with the profile of a GPU")
        devices, per_node = profile.machine.processes, profile.machine.processes_per_node
        per_node = per_node if devices > per_node else max(per_node, _USUAL_NODE)
    else:
        device, devices = _local(options)
    per_node = given.gpus_per_node or per_node
    if given.gpus and given.nodes and given.gpus != given.nodes * per_node:
        raise SnugfitError(f"{given.nodes} nodes of {per_node} GPUs are not {given.gpus} GPUs.")
    devices = given.gpus or (given.nodes * per_node if given.nodes else devices)
    if device.is_cpu and devices > 1 and not (profile and profile.collectives):
        raise SnugfitError(
            f"This machine has no GPU to count {devices} of; name one with --gpu, or give a "
            "--profile that was made under torchrun."
        )
    if given.memory and parse_size(given.memory) < _LEAST_MEMORY:
        raise SnugfitError(f"A memory of {given.memory} is too small; give a unit, as in 80GiB.")
    device = dataclasses.replace(
        device,
        memory=parse_size(given.memory) if given.memory else device.memory,
        link=given.link_bandwidth * _GIGA if given.link_bandwidth else device.link,
        network=given.network_bandwidth * _GIGA if given.network_bandwidth else device.network,
    )
    return Cluster(device, devices, per_node, CPU_EFFICIENCY if device.is_cpu else Efficiency())


def _read_file(path: File) -> HardwareFile:
    try:
        return HardwareFile.build({"config": path})
    except SnugfitError as error:  # its keys are not flags
        text = str(error).replace("--config", "--hardware").replace("rank: 8", "gpu: h100")
        keys = ", ".join(each.name for each in dataclasses.fields(HardwareFile)[1:])
        text = text.replace("see --help.", f"the keys are {keys}.")
        text = re.sub(r"^--([\w-]+)", lambda key: f"{path}: {key[1].replace('-', '_')}", text)
        raise SnugfitError(text) from None


def _described(given: HardwareFile) -> Device:
    if given.gpu:
        device = find_gpu(given.gpu)
    elif missing := [k for k in ("memory", "tflops", "memory_bandwidth") if not getattr(given, k)]:
        raise SnugfitError(f"{given.config} needs `gpu`, or else {' and '.join(missing)}.")
    else:
        device = Device("a custom GPU", 0, 1, USUAL_SUSTAINED, 0, _PCIE, _ETHERNET)
    peak = given.tflops * _TERA if given.tflops else device.peak
    return dataclasses.replace(
        device,
        name=given.name or device.name,
        peak=peak,
        sustained=device.sustained * peak / device.peak,
        bandwidth=given.memory_bandwidth * _GIGA if given.memory_bandwidth else device.bandwidth,
    )


def _check_profile(device: Device, profile: Profile | None) -> None:
    if not profile:
        return
    machine = profile.machine
    if machine.is_cpu:
        raise SnugfitError(
            f"The profile was measured on a CPU, so it says nothing of {device.name}; leave out "
            "--profile, or the hardware."
        )
    if (known := known_gpu(machine.device, machine.memory_bytes)) and known.peak != device.peak:
        log.warning(f"The profile's times are those of {machine.device}, not of {device.name}.")


def _profiled(profile: Profile) -> Device:
    machine = profile.machine
    if machine.is_cpu:
        device = cpu_device(machine.memory_bytes, machine.threads)
    elif not (known := known_gpu(machine.device, machine.memory_bytes)):
        log.warning(f"{machine.device} is not known, so utilization is against an A100's peak.")
        device = GPUS["a100-80gb"]
    else:
        device = known
    return dataclasses.replace(device, name=machine.device, memory=machine.memory_bytes)


def _local(options: PlanOptions) -> tuple[Device, int]:
    gpus = [] if options.device == "cpu" else local_gpus()
    if not gpus:
        return cpu_device(hardware.free_memory()), 1
    name, memory = gpus[0]
    if not (known := known_gpu(name, memory)):
        raise SnugfitError(
            f"The planner does not know this machine's {name}; give --profile or --hardware, or "
            "--device cpu."
        )
    if len(set(gpus)) > 1:
        log.warning(f"This machine's GPUs differ, and all are taken for the first, {name}.")
    if re.search(r"\b(pcie|nvl|laptop)\b", name.lower()):
        log.warning(
            f"{name} is taken for {known.name} without NVLink, and may be slower; "
            "--profile or --hardware gives its own speed."
        )
        known = dataclasses.replace(known, link=min(known.link, _PCIE))
    return dataclasses.replace(known, name=name, memory=memory), len(gpus)
