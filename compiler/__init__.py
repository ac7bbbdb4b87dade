"""The command line, the front ends and the driver that runs the passes."""
