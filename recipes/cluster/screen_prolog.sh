#!/bin/bash
# A SLURM prolog that screens a job's GPUs, and drains the node if one is proven bad. In slurm.conf:
#
#   Prolog=/etc/slurm/screen_prolog.sh
#   PrologFlags=Alloc
#   BatchStartTimeout=90
#   SchedulerParameters=nohold_on_prolog_fail
#
# It runs as root, so only root may be able to write to this file and to the installation that it names.

export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin # a prolog gets none

llmft=${LLMFT:-/opt/llmft/bin/llmft}
# For the log and for evidence.
folder=${LLMFT_SCREEN_FOLDER:-/var/log/llmft}
# Off, since a broken installation is unknown too, and would drain every node in turn.
drains_unknown=${LLMFT_DRAIN_UNKNOWN:-no}
# Whether a job without GPUs has the CPU screened.
screens_cpu=${LLMFT_SCREEN_CPU:-no}
# A rate, such as 0.01, rehearses a bad node.
drill=${LLMFT_DRILL:-}

options=(--evidence "$folder")
if [[ -n $SLURM_JOB_GPUS ]]; then
    # Only this job's, since other jobs are using the rest. SLURM numbers them as the bus does.
    export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-$SLURM_JOB_GPUS}
elif [[ $screens_cpu == yes ]]; then
    options+=(--device cpu)
else
    exit 0
fi
[[ -z $drill ]] || options+=(--drill "$drill")

mkdir -p "$folder"
output=$(timeout --kill-after=1 58 "$llmft" screen "${options[@]}" 2>&1)
status=$?
printf '%s job %s, status %s\n%s\n\n' "$(date -u +%FT%TZ)" "$SLURM_JOB_ID" "$status" "$output" >>"$folder/screen.log"

# Python also exits with 1 if it cannot start, so the status alone is no verdict.
verdict=$(grep -m 1 -E '^(good|bad|unknown)[ :]' <<<"$output")
if ((status == 0)) || [[ $verdict != bad* && $drains_unknown != yes ]]; then
    exit 0
fi
# A failed prolog drains the node by itself, but only with "Prolog error" as the reason.
scontrol update NodeName="$SLURMD_NODENAME" State=DRAIN Reason="llmft screen: ${verdict:-unknown: status $status}"
exit 1
