#!/usr/bin/env bash
# The suite between two nodes. Submit it from the repository's root, with the environment that has gpumpi active:
#   sbatch --partition=YOURS bench/two_nodes.sbatch
#SBATCH --job-name=gpumpi-bench
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=00:20:00
set -euo pipefail

# Add --mpi=pmix or --mpi=pmi2 if the site's default does not suit the MPI library.
export MPIRUN="srun --cpus-per-task=$SLURM_CPUS_PER_TASK" RESULTS=results/$SLURM_JOB_ID PAIRS=1
$MPIRUN gpumpi-info
bench/suite.sh --baseline pinned
PROTOCOLS=staged bench/chunk_size.sh
