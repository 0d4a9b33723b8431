# One array task a run. Before its time is up a task is requeued, and resumes from its checkpoint.
defaults:
  - submitit_slurm

name: convformer
timeout_min: 720
max_num_timeout: 50
gpus_per_node: 1
cpus_per_task: 8
mem_gb: 32
array_parallelism: 25
