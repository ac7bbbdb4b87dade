# Data parallelism over every device, with the model sharded. Set cluster.devices.
dp: ${cluster.devices}
tp: 1
pp: 1
zero: 3
