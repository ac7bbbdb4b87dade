# This machine. Ranks may outnumber its GPUs, and then run on the CPU.
devices: null
