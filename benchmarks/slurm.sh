#!/usr/bin/env bash
# Run a small study on a one-node Slurm on loopback, and compare its tables with a local run's.
# It needs root, Debian's slurm-wlm and munge, and `chariot` on the PATH. It leaves nothing running.
set -euo pipefail

work_directory=$(mktemp -d)
chmod 755 "$work_directory"
export SLURM_CONF=$work_directory/slurm.conf
daemons=()

clean_up() {
    scancel --me 2>/dev/null || true
    for daemon in "${daemons[@]}"; do kill "$daemon" 2>/dev/null || true; done
    wait
    rm -rf "$work_directory"
}
trap clean_up EXIT

mkdir "$work_directory"/{state,spool,bin}
# Snakemake's plugin clears SLURM_CONF, so each command gets a wrapper that restores it.
for name in sacct sbatch scancel scontrol sinfo squeue srun; do
    printf '#!/bin/sh\nSLURM_CONF=%s exec %s "$@"\n' "$SLURM_CONF" "$(command -v $name)" \
        >"$work_directory/bin/$name"
    chmod +x "$work_directory/bin/$name"
done
export PATH=$work_directory/bin:$PATH

mungekey --create --keyfile "$work_directory/munge.key"
munged --foreground --force --key-file "$work_directory/munge.key" --socket "$work_directory/munge.socket" \
    --pid-file "$work_directory/munged.pid" --seed-file "$work_directory/munged.seed" 2>"$work_directory/munged.log" &
daemons+=($!)

cat >"$SLURM_CONF" <<CONF
ClusterName=chariot
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$work_directory/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$work_directory/state
SlurmdSpoolDir=$work_directory/spool
SlurmctldPidFile=$work_directory/slurmctld.pid
SlurmdPidFile=$work_directory/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MinJobAge=3600
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000
PartitionName=main Nodes=localhost Default=YES State=UP
CONF
sleep 1
slurmctld -D 2>"$work_directory/slurmctld.log" &
daemons=($! "${daemons[@]}")
slurmd -D -N localhost 2>"$work_directory/slurmd.log" &
daemons=($! "${daemons[@]}")
timeout 60 bash -c 'until srun true 2>/dev/null; do sleep 1; done' ||
    { tail "$work_directory"/*.log; echo "Slurm did not start" >&2; exit 1; }

cat >"$work_directory/small.yaml" <<SETTINGS
synthetic: {people: 20000, hazard_multiplier: 3}
imputation: {chains: 4, iterations: 3}
bootstrap: {samples: 6}
computing: {chains_per_job: 2, bootstraps_per_job: 3}
SETTINGS
for study in local cluster; do chariot init "$work_directory/$study"; done
(cd "$work_directory/local" && chariot run --configfile ../small.yaml --quiet all)
# With no accounting database, squeue reports on jobs.
(cd "$work_directory/cluster" && chariot run --configfile ../small.yaml --profile profiles/slurm \
    --slurm-status-command squeue --slurm-init-seconds-before-status-checks 3 \
    --seconds-between-status-checks 3 --slurm-no-account) ||
    { find "$work_directory/cluster/.snakemake/slurm_logs" -name "*.log" -exec tail -n 30 {} +; exit 1; }

diff -r --exclude='.*' "$work_directory"/{local,cluster}/results/release/tables
cmp "$work_directory"/{local,cluster}/results/release/model.json
echo "$(squeue --noheader --states=COMPLETED | wc -l) Slurm jobs gave the same tables and model as a local run."
