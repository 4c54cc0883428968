#!/usr/bin/env bash
# slurm_cluster.sh FOLDER: runs a Slurm cluster of two nodes, whose files go in FOLDER, until its input is closed.
# It has namespaces of its own, with loopback as the only network, and takes all of its processes with it.
set -euo pipefail
if (($$ != 1)); then
  exec unshare --net --uts --pid --mount --fork --kill-child --mount-proc bash "$0" "$@"
fi
folder=$1
cd "$folder"

ip link set lo up
# Slurm's look-ups, with AI_ADDRCONFIG, find nothing while 127.0.0.1 is the only address.
ip address add 127.0.0.2/8 dev lo
ip address add 127.0.0.3/8 dev lo
hostname controller
printf '127.0.0.1 localhost controller\n127.0.0.2 node1\n127.0.0.3 node2\n' >hosts
mount --bind hosts /etc/hosts
printf 'passwd: files\ngroup: files\nhosts: files\n' >nsswitch.conf
mount --bind nsswitch.conf /etc/nsswitch.conf
echo "nameserver 127.0.0.1" >resolv.conf
mount --bind resolv.conf /etc/resolv.conf

export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=controller
SlurmUser=root
# A requeued job waits until its credential has expired.
AuthInfo=socket=$folder/munge.socket,cred_expire=10
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/%n.spool
SlurmctldPidFile=$folder/controller.pid
SlurmdPidFile=$folder/%n.pid
SlurmctldLogFile=$folder/controller.log
SlurmdLogFile=$folder/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
MessageTimeout=60
# The time from scancel's SIGTERM to its SIGKILL. The default of 30 s is too short on a busy machine.
KillWait=90
GresTypes=gpu
NodeName=node1 Port=17001 CPUs=1 RealMemory=8000 Gres=gpu:8
NodeName=node2 Port=17002 CPUs=1 RealMemory=8000 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
CONF
# launch/slurm.sh asks for eight GPUs on each node. These are null devices.
for number in {0..7}; do
  mknod "gpu$number" c 1 3
done
echo "Name=gpu File=$folder/gpu[0-7]" >gres.conf

mkdir state
mungekey --create --keyfile=munge.key
munged --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" --pid-file="$folder/munge.pid" \
  --log-file="$folder/munge.log" --seed-file="$folder/munge.seed"
slurmctld
for node in node1 node2; do
  # As on Debian, a node's own name resolves to an address at which no other node could reach it.
  sed "s/.* $node\$/127.0.1.1 $node/" hosts >"$node.hosts"
  unshare --uts --mount sh -c "hostname $node && mount --bind $node.hosts /etc/hosts && slurmd -N $node"
done

for _ in {1..120}; do
  if [[ $(sinfo --noheader --states=idle --format=%D) == 2 ]]; then
    echo ready
    read -r _ || true
    exit 0
  fi
  sleep 0.5
done
echo "The nodes did not come up. See the logs in $folder." >&2
exit 1
