"""Support code for a compiled program. It needs torch, numpy and safetensors alone."""
