#!/usr/bin/env bash
# sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 recipes/cluster/fit.sbatch OUT --config recipes/gpt2.yaml
#
# `llmft fit` on SLURM, one task a device. The job goes back into the queue before its time limit, when a rank is
# killed, and after a persistent fault, then without that node. Each time it resumes from the newest good checkpoint.
#
#SBATCH --job-name=llmft
#SBATCH --requeue
#SBATCH --open-mode=append
# The ranks finish their step and any repair, save, and requeue the job. Allow for a rollback and a checkpoint.
#SBATCH --signal=USR1@600
set -uo pipefail

out=${1:?Give the output folder first, then the options of llmft fit.}
shift

# A rank with an error of its own says so in this file. The status cannot: its peers hang, and are killed.
export LLMFT_ERROR_FILE=$out/llmft-error-${SLURM_JOB_ID}-${SLURM_RESTART_COUNT:-0}.txt

# Not --kill-on-bad-exit, whose kills would hide the exit code.
srun --wait=120 llmft fit "$@" --out "$out"
status=$?

if [[ -s $LLMFT_ERROR_FILE ]] && ((status > 128)); then
    echo "Not requeueing, since a rank had this error: $(head -n 1 "$LLMFT_ERROR_FILE")" >&2
    exit 1
fi

# 75 is a persistent fault, and above 128 a signal. Anything else would only happen again, and 130 is Ctrl-C.
if ((status == 130 || (status != 75 && status <= 128))); then
    exit "$status"
fi
if ((${SLURM_RESTART_COUNT:-0} >= ${LLMFT_MAX_RESTARTS:-20})); then
    echo "Giving up after ${SLURM_RESTART_COUNT:-0} restarts." >&2
    exit "$status"
fi

# The job may be back in the queue, or cancelled, already.
job=$(scontrol show job --oneliner "$SLURM_JOB_ID")
[[ $job == *" JobState=RUNNING "* ]] || exit "$status"

bad_hosts=$(llmft strikes "$out" --exclude) || exit "$status"
if [[ $job =~ \ ExcNodeList=([^ \(]+) ]]; then
    bad_hosts=${BASH_REMATCH[1]}${bad_hosts:+,$bad_hosts}
fi

# Only a waiting job's nodes can be changed, and requeueing sends this script SIGTERM.
trap '' TERM
scontrol requeuehold "$SLURM_JOB_ID"
if [[ -n $bad_hosts ]]; then
    echo "Requeueing without $bad_hosts." >&2
    scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$bad_hosts"
fi
scontrol release "$SLURM_JOB_ID"
exit "$status"
