# NVIDIA's Selene: 8 A100 on NVSwitch, and 8 HDR InfiniBand adapters of 200 Gbit/s.
device: cuda
device_memory: 80GiB
devices_per_node: 8

# Nominal.
peak_tflops: 312
fp32_tflops: 19.5
multiprocessors: 108
host_link_gb_s: 31

# Fitted to published runs by `python -m bench.accuracy RUNS.yaml --fit`, at most the nominal figure.
bf16_tflops: 310.3            # of 312
fp16_tflops: 310.3
memory_gb_s: 1336             # of 2039
intra_node_gb_s: 252.7        # of 300
inter_node_gb_s: 200.0        # of 200
inter_node_ring_gb_s: 49.97   # of 200

# Assumed.
operator_us: 5
intra_node_us: 5
inter_node_us: 10
