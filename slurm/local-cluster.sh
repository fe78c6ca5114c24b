#!/bin/bash
# A real Slurm on this machine, for trying and testing jobs. Its nodes (n1, n2, ...) have four fake GPUs each.
#
#   local-cluster.sh install            install the Debian or Ubuntu packages that it needs
#   local-cluster.sh up DIR [NODES]     start a cluster that keeps all its files in DIR (a short path without spaces)
#   local-cluster.sh run DIR COMMAND... run sbatch, squeue, tokenmill submit ... against it
#   local-cluster.sh boot DIR NODE      start a node's slurmd again
#   local-cluster.sh down DIR           end the cluster and everything that runs in it
#
# It needs root. Each cluster lives in a network namespace of its own, with only a loopback interface: no other host
# can reach it, it can reach none, and any number of clusters can run side by side.
#
# Partitions: `main` (the default), and `urgent`, which preempts it.
set -euo pipefail
PATH=$PATH:/usr/sbin

usage() {
    sed -n '4,8s/^#  //p' "$0" >&2
    exit 2
}

install() {
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
        slurmctld slurmd slurm-client munge openmpi-bin libpmix-dev iproute2
}

# The namespace has no name. It lasts as long as a sleeping process, whose id and namespace DIR records.
is_up() {
    [[ -f $dir/namespace ]] && read -r reaper namespace <"$dir/namespace" &&
        [[ $(readlink "/proc/$reaper/ns/net") == "$namespace" ]]
}

require_up() {
    is_up || { echo "no cluster is up in $dir" >&2; exit 1; }
    enter=(nsenter --target "$reaper" --net)
    export SLURM_CONF=$dir/slurm.conf
    # What a site would set for Open MPI between nodes that are joined by loopback.
    export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo
}

daemon() {
    "${enter[@]}" "$@" </dev/null &>>"$dir/startup.log"
}

configure() {
    local nodes=$1
    for gpu in 0 1 2 3; do
        [[ -e $dir/gpu$gpu ]] || mknod "$dir/gpu$gpu" c 1 3
    done
    echo "Name=gpu File=$dir/gpu[0-3]" >"$dir/gres.conf"
    cat >"$dir/slurm.conf" <<CONF
ClusterName=local
SlurmUser=root
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket=$dir/munge.socket,cred_expire=10  # a requeued job waits this long
MailProg=/bin/true
# MPICH names its shared memory after the job's id, and all clusters have the same /dev/shm.
FirstJobId=$((RANDOM * 1000 + 1))

# Every node is this machine, and claims more than it has.
NodeName=n[1-$nodes] NodeAddr=127.0.0.1 NodeHostname=localhost Port=[7001-$((7000 + nodes))] CPUs=64 Gres=gpu:4
SlurmdParameters=config_overrides
GresTypes=gpu
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none

PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE

# React in seconds, not minutes.
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdTimeout=15
KillWait=15
ReturnToService=2

StateSaveLocation=$dir/controller
SlurmctldLogFile=$dir/controller.log
SlurmctldPidFile=$dir/controller.pid
SlurmdSpoolDir=$dir/%n
SlurmdLogFile=$dir/%n.log
SlurmdPidFile=$dir/%n.pid
TmpFS=$dir/%n
CONF
}

up() {
    local nodes=${1:-2}
    if is_up; then echo "a cluster is already up in $dir" >&2; exit 1; fi
    mkdir -p "$dir/controller"
    configure "$nodes"

    unshare --net setsid sleep infinity </dev/null &>/dev/null &
    reaper=$!
    while [[ $(readlink "/proc/$reaper/ns/net") == "$(readlink /proc/$$/ns/net)" ]]; do sleep 0.01; done
    echo "$reaper $(readlink "/proc/$reaper/ns/net")" >"$dir/namespace"
    require_up
    trap 'tail "$dir"/*.log >&2; down' EXIT
    daemon ip link set lo up
    daemon ip address add 127.0.0.2/8 dev lo # name look-ups fail on a host whose only address is 127.0.0.1

    (umask 077 && head --bytes 64 /dev/urandom >"$dir/munge.key")
    daemon munged --force --key-file="$dir/munge.key" --socket="$dir/munge.socket" \
        --log-file="$dir/munge.log" --pid-file="$dir/munge.pid" --seed-file="$dir/munge.seed"
    daemon slurmctld -c -i
    for node in $(seq --format n%g "$nodes"); do boot "$node"; done

    until [[ $("${enter[@]}" sinfo --noheader --partition main --states idle --format %D) == "$nodes" ]]; do
        ((SECONDS < 60)) || exit 1
        sleep 0.1
    done
    trap - EXIT
}

boot() {
    require_up
    mkdir -p "$dir/$1"
    daemon slurmd -N "$1"
}

members() {
    find /proc/[0-9]*/ns/net -maxdepth 0 -lname "${namespace//[][]/?}" 2>/dev/null | cut -d/ -f3 || true
}

down() {
    is_up || return 0
    local pids
    # The reaper goes last: until then, no new namespace can be given the same number.
    while pids=$(members | grep -vx "$reaper"); do
        xargs kill -KILL <<<"$pids" 2>/dev/null || true
        sleep 0.05
    done
    kill -KILL "$reaper"
    rm "$dir/namespace"
}

[[ ${1:-} == install ]] && { install; exit; }
(($# >= 2)) || usage
action=$1 dir=$(realpath --canonicalize-missing "$2")
shift 2
case $action in
    up | boot | down) "$action" "$@" ;;
    run) require_up && exec "${enter[@]}" "$@" ;;
    *) usage ;;
esac
