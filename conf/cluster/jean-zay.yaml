# Jean Zay, where BLOOM was trained: 8 A100 on NVLink, and 4 Omni-Path links of 100 Gbit/s.
device: cuda
device_memory: 80GiB
devices_per_node: 8

# Nominal.
peak_tflops: 312
fp32_tflops: 19.5
multiprocessors: 108
host_link_gb_s: 31

# Fitted to published runs by `python -m bench.accuracy RUNS.yaml --fit`, at most the nominal figure.
bf16_tflops: 233.6            # of 312
fp16_tflops: 233.6
memory_gb_s: 2039             # of 2039
intra_node_gb_s: 130.0        # of 300
inter_node_gb_s: 50.00        # of 50
inter_node_ring_gb_s: 10.52   # of 50

# Assumed.
operator_us: 5
intra_node_us: 5
inter_node_us: 10
