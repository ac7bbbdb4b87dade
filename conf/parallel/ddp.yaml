# Data parallelism over every device, each with the whole model. Set cluster.devices.
dp: ${cluster.devices}
tp: 1
pp: 1
zero: 0
