#!/usr/bin/env bash
# A one-node Slurm on loopback, for trying launcher=slurm. Needs root, and Debian's packages:
#
#   apt-get install --no-install-recommends slurmctld slurmd slurm-client munge iproute2
#   scripts/slurm_local.sh                  # a shell in which sbatch works
#   scripts/slurm_local.sh python scripts/check_slurm.py
#
# It runs in network and process namespaces of its own. So nothing outside can reach the daemons,
# they reach nothing, and they end with the command. The partition `high` preempts `low`.
set -euo pipefail

if [[ -z ${SLURM_LOCAL_STATE:-} ]]; then
    for program in munged slurmctld slurmd sbatch ip unshare; do
        command -v "$program" > /dev/null || { echo "$program is missing: see the top of $0" >&2; exit 2; }
    done
    SLURM_LOCAL_STATE=$(mktemp -d)
    export SLURM_LOCAL_STATE
    trap 'rm -rf "$SLURM_LOCAL_STATE"' EXIT
    unshare --net --pid --fork --kill-child --mount-proc "$0" "$@"
    exit
fi

state=$SLURM_LOCAL_STATE
node=$(hostname -s)
ip link set lo up
# With only 127.0.0.1, the C library takes the machine to have no IPv4, and resolves no address.
ip address add 127.0.0.2/8 dev lo
chmod 755 "$state"
mkdir "$state/controller" "$state/node"

mungekey --create --keyfile "$state/munge.key"
munged --force --key-file "$state/munge.key" --socket "$state/munge.socket" \
    --pid-file "$state/munge.pid" --log-file "$state/munge.log" --seed-file "$state/munge.seed"

export SLURM_CONF=$state/slurm.conf
cat > "$SLURM_CONF" << END
ClusterName=local
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket,cred_expire=10
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
NodeName=$node NodeAddr=127.0.0.1 CPUs=${SLURM_LOCAL_CPUS:-2} RealMemory=4000
PartitionName=low Nodes=$node Default=YES PriorityTier=1
PartitionName=high Nodes=$node PriorityTier=2
END
slurmctld
slurmd -N "$node"

for _ in $(seq 60); do
    if [[ $(sinfo --noheader --partition low --format %T 2> /dev/null) == idle ]]; then
        "${@:-${SHELL:-bash}}"
        exit
    fi
    sleep 0.5
done
echo "Slurm didn't start:" >&2
tail -n 20 "$state"/slurm*.log >&2
exit 1
