"""One rank of a measurement: `torchrun ... -m shardwright.compiler.measure FILE cpu|cuda`."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import yaml

from shardwright.compiler.measure.clock import Clock
from shardwright.compiler.measure.probes import start_probes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("device", choices=["cpu", "cuda"])
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, or use `shardwright measure` on one machine")
    device, per_node = torch.device("cpu"), int(os.environ["LOCAL_WORLD_SIZE"])
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    speeds = start_probes(Clock(device), per_node).speeds()
    cluster: dict[str, object] = {"device": device.type, "devices_per_node": per_node}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        cluster |= {"device_memory": gpu.total_memory, "multiprocessors": gpu.multi_processor_count}
    cluster |= {key: float(f"{speed:.4g}") for key, speed in speeds.items()}
    if dist.get_rank() == 0:
        how = f"ranks: {dist.get_world_size()}, threads of each: {torch.get_num_threads()}"
        text = yaml.safe_dump(cluster, sort_keys=False)
        arguments.file.write_text(f"# Measured with all ranks busy ({how}).\n{text}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
