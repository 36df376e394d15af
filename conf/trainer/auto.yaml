# The faster of the CPU and one GPU for the workload. With devices above 1, GPUs if there are that many.
accelerator: auto
devices: 1
