"""Output in the layouts of nvidia-smi, dcgmi, amd-smi, kubectl and others. None of it came from a real machine."""

import json
import textwrap

import yaml

from tests.health.texts import UUIDS

H100, A100_PCIE = "NVIDIA H100 80GB HBM3", "NVIDIA A100 80GB PCIe"


def address(gpu):
    return f"00000000:{gpu + 1}B:00.0"


def indented(tree, depth=1, gap=" "):
    return "".join(
        f"{'    ' * depth}{key}{':' * (not gap)}\n{indented(value, depth + 1, gap)}"
        if isinstance(value, dict)
        else f"{'    ' * depth}{key}{gap * (38 - len(key))}: {value}\n"
        for key, value in tree.items()
    )


def smi_query(*changes):
    """`nvidia-smi -q`, with a GPU for each dictionary of sections."""
    text = f"\n======NVSMI LOG======\n\nDriver Version    : 535.183.01\n\nAttached GPUs     : {len(changes)}\n"
    for gpu, change in enumerate(changes):
        sections = {"Product Name": H100, "GPU UUID": UUIDS[gpu], "PCI": {"Replays Since Reset": 0}} | volatile(0)
        text += f"GPU {address(gpu)}\n{indented(sections | change | {'Processes': 'None'})}\n"
    return text


def volatile(uncorrectable, corrected=0):
    counts = {"DRAM Correctable": corrected, "DRAM Uncorrectable": uncorrectable}
    return {"ECC Errors": {"Volatile": counts, "Aggregate": {"DRAM Uncorrectable": 7}}}


def fabric(state="Completed", status="Success", **health):
    return {"Fabric": {"State": state, "Status": status, "Health": {"Summary": "N/A"} | health}}


def smi_table(*errors):
    """As drivers before 530 draw it, with no line for MIG."""
    border = f"+{'-' * 31}+{'-' * 22}+{'-' * 22}+\n"
    rows = (
        f"|   {gpu}  Tesla V100-SXM2...  Off  | {address(gpu)} Off | {count:>20} |\n"
        f"| N/A   35C    P0    41W / 300W |      0MiB / 32510MiB |      0%      Default |\n{border}"
        for gpu, count in enumerate(errors)
    )
    return f"| NVIDIA-SMI 440.33.01    Driver Version: 440.33.01    CUDA Version: 10.2     |\n{border}{''.join(rows)}"


def smi_csv(column, *values):
    rows = (f"{value}, 81559 MiB, {UUIDS[gpu]}, 0, {gpu}\n" for gpu, value in enumerate(values))
    return f"{column}, memory.total [MiB], uuid, retired_pages.pending, index\n{''.join(rows)}"


def gpu_exporter(name, *values):
    series = {"nvidia_smi_index": range(len(values)), "nvidia_smi_retired_pages_pending": [0] * len(values)}
    return "".join(
        f'{metric}{{uuid="{UUIDS[gpu].removeprefix("GPU-")}"}} {value}\n'
        for metric, column in (series | {f"nvidia_smi_{name}": values}).items()
        for gpu, value in enumerate(column)
    )


def smi_nvlinks(model, *links):
    """Each GPU's links as a word of U and D."""
    return "".join(
        f"GPU {gpu}: {model} (UUID: {UUIDS[gpu]})\n"
        + "".join(f"     Link {n}: {'26.562 GB/s' if mark == 'U' else '<inactive>'}\n" for n, mark in enumerate(marks))
        for gpu, marks in enumerate(links)
    )


def dcgmi_nvlinks(*links):
    gpus = "".join(f"    gpuId {gpu}:\n        {' '.join(marks)}\n" for gpu, marks in enumerate(links))
    return f"GPUs:\n{gpus}NvSwitches:\n    physicalId 8:\n        U U D D X X\n"


def framed(title, rows):
    border = f"+{'-' * 27}+{'-' * 48}+\n"
    lines = (
        f"+-----  {left}  {'-' * (18 - len(left))}+{'-' * 48}+\n" if right is None else f"| {left:<26}| {right:<47}|\n"
        for left, right in rows
    )
    return f"{border}| {title:<75}|\n+{'=' * 27}+{'=' * 48}+\n{''.join(lines)}{border}"


def diag_table(status="Pass", message="", kind="Warning", category="Hardware"):
    """DCGM 4's, for two GPUs, with that result on the second."""
    cells = [message[start : start + 45] for start in range(0, len(message), 45)]
    notes = [(f"{kind}: GPU1" if not place else "", cell) for place, cell in enumerate(cells)]
    rows = [("Metadata", None), ("DCGM Version", "4.2.3"), (category, None), ("memory", status)]
    rows += [("", "GPU0: Pass"), ("", f"GPU1: {status}"), *notes, ("Integration", None), ("pcie", "Pass")]
    return framed(f"{'Diagnostic':<26}| Result", [*rows, ("", "GPU0: Pass"), ("", "GPU1: Pass")])


def health_table(status=None, message=""):
    """DCGM 2's, with that incident on GPU 1."""
    lines = [("", line) for line in textwrap.wrap(f"Memory system: {status} - {message}", 45)]
    rows = [("Overall Health", status or "Healthy"), *([("GPU ID: 1", status), *lines] if status else [])]
    return framed("Health Monitor Report", rows)


def amd_smi(form, *errors, corrected=2):
    cards = [{"total_correctable_count": corrected, "total_uncorrectable_count": count} for count in errors]
    if form == "json":
        return json.dumps({"gpu_data": [{"gpu": gpu, "ecc": ecc} for gpu, ecc in enumerate(cards)]}, indent=4)
    if form == "csv":
        return f"gpu,{','.join(cards[0])}\n" + "".join(f"{gpu},{corrected},{n}\n" for gpu, n in enumerate(errors))
    upper = ({"ECC": {key.upper(): value for key, value in ecc.items()}} for ecc in cards)
    return "".join(f"GPU: {gpu}\n{indented(ecc, gap='')}\n" for gpu, ecc in enumerate(upper))


def ibstat(*ports):
    """Each port is a state, a physical state, a rate and a link layer."""
    return "".join(
        f"CA 'mlx5_{n}'\n"
        + indented(
            {
                "CA type": "MT4123",
                "Port 1": {"State": state, "Physical state": physical, "Rate": rate, "Link layer": layer},
            },
            gap="",
        )
        for n, (state, physical, rate, layer) in enumerate(ports)
    )


def ibstatus(*ports):
    return "".join(
        f"Infiniband device 'mlx5_{n}' port 1 status:\n\tstate:\t\t 4: {state.upper()}\n\tphys state:\t 5: {physical}\n"
        f"\trate:\t\t {rate} Gb/sec (4X HDR)\n\tlink_layer:\t {layer}\n\n"
        for n, (state, physical, rate, layer) in enumerate(ports)
    )


def nccl(bus_gb_s, wrong=0, hosts=("n1",) * 8, model="NVIDIA A100-SXM4-80GB", ratio=1.75, size=1 << 32):
    """An older version's, under mpirun's --tag-output."""
    ranks = (f"#   Rank {n:2} Pid 7 on {host} device {n:2} [0x{n}b] {model}" for n, host in enumerate(hosts))
    half = f"9999.1 {bus_gb_s / ratio:.2f} {bus_gb_s:.2f} {wrong}"
    lines = ["# nThread 1 nGpus 1 minBytes 8 maxBytes 8589934592", *ranks]
    lines += [
        f"#  size  count  type  redop {' time algbw busbw #wrong' * 2}",
        f"  {size} {size // 4} float sum {half} {half}",
    ]
    lines += [f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}"]
    return "".join(f"[1,0]<stdout>:{line}\n" for line in lines)


def node_yaml(kind="Ready", status="True", reason="", message="", resource="nvidia.com/gpu", model=None, **annotations):
    counts, labels = {resource: "20" if annotations else "4"}, {"nvidia.com/gpu.product": model} if model else {}
    condition = {"type": kind, "status": status, "reason": reason, "message": message}
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": "n1", "labels": labels, "annotations": annotations},
    }
    return yaml.safe_dump(
        node | {"status": {"capacity": counts, "allocatable": dict(counts), "conditions": [condition]}}
    )


def described(name="n1", allocatable=4, condition="Ready True KubeletReady fine", annotation="a: b", capacity=4):
    kind, status, rest = condition.split(" ", 2)
    dates = "Mon, 04 Mar 2030 01:02:03 +0100   " * 2
    return f"""Name:               {name}
Roles:              worker
Labels:             kubernetes.io/os=linux
                    node-role.kubernetes.io/worker=
Annotations:        {annotation}
Taints:             nvidia.com/gpu=present:NoSchedule
Unschedulable:      false
Lease:
  HolderIdentity:  {name}
Conditions:
  Type   Status  LastHeartbeatTime  LastTransitionTime  Reason  Message
  {kind}   {status}   {dates}{rest}
Capacity:
 cpu:             8
 nvidia.com/gpu:  {capacity}
Allocatable:
 cpu:             7910m
 nvidia.com/gpu:  {allocatable}
Events:
  Normal  Starting  1m  kubelet  Starting kubelet.

"""


def kernel(*messages, time="2030-03-04T01:02:03+0100", host="n1"):
    return "".join(f"{time} {host} kernel: {message}\n" for message in messages)


def bug_report(*sections):
    head = "Start of NVIDIA bug report log file.\n\nuname: Linux n1 5.15.0-1 #1 SMP x86_64\n"
    return f"\n{'_' * 44}\n\n".join(["", head, *sections, "End of NVIDIA bug report log file.\n"])
