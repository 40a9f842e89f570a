#!/bin/bash
# Try it first:  accelerator-connector explain --sbatch examples/slurm.sbatch
# Then, from the repository's root and with its environment active:  sbatch examples/slurm.sbatch
#SBATCH --job-name=digits
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:10:00
# On a cluster with GPUs, remove one # from the next line: one GPU for each task.
##SBATCH --gpus-per-node=2

# The ranks, the nodes and the address all come from SLURM.
srun python examples/digits.py --strategy ddp_sharded "$@"
