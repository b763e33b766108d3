#!/bin/bash
# A training command as a SLURM job that saves ten minutes before its limit, and queues itself again until it is done.
#
#     sbatch --nodes=2 scripts/slurm.sh pretrain --config mcl-base --corpus /shared/prepared --out /shared/runs/base
#
# Submit it with the environment activated. sbatch's own options overrule those below.
#SBATCH --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=32
#SBATCH --time=04:00:00 --signal=USR1@600 --requeue --open-mode=append
set -eu

if [[ " $* " != *" --out"[\ =]* || " $* " == *" --overwrite "* ]]; then
    echo "error: Give --out, and no --overwrite. Otherwise each job would start the run anew." >&2
    exit 2
fi

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
torchrun_options=(
    --nnodes "$SLURM_NNODES" --nproc-per-node "${NPROC_PER_NODE:-gpu}"
    --master-addr "$first_node" --master-port "${MASTER_PORT:-29500}"
    # Left to itself, torchrun dies of SIGUSR1 without passing it on, and allows 30 seconds for a checkpoint.
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGUSR1 --shutdown-timeout 540
)

# Some versions of srun do not inherit --cpus-per-task, and would bind all of a node's processes to one core.
status=0
summary=$(
    srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' node "${torchrun_options[@]}" -m multicourse "$@" --json
) || status=$?
echo "$summary"

# After a signal torchrun's status is 1, so only the summary tells a saved run from a failed one.
case "$summary" in
*'"finished": false'*) scontrol requeue "$SLURM_JOB_ID" ;;
*'"finished": true'*) ;;
*) exit "$status" ;;
esac
