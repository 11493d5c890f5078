#!/usr/bin/env bash
# Runs a torchrun script on two network namespaces joined by a limited link. Needs root and iproute2.
#   benchmarks/two_hosts.sh 1gbit 2 benchmarks/step_time.py --models wide
set -euo pipefail
rate=$1 ranks_per_host=$2
shift 2

host() { echo "instep-bench-$$-$1"; }
trap 'ip netns delete "$(host 0)"; ip netns delete "$(host 1)"' EXIT
ip netns add "$(host 0)"
ip netns add "$(host 1)"
ip -n "$(host 0)" link add link0 type veth peer name link0 netns "$(host 1)"
for node in 0 1; do
  ip -n "$(host $node)" address add "10.77.0.$((node + 1))/24" dev link0
  ip -n "$(host $node)" link set link0 up
  ip -n "$(host $node)" link set lo up
  tc -n "$(host $node)" qdisc add dev link0 root tbf rate "$rate" burst 1mb latency 50ms
done

launchers=()
for node in 0 1; do
  ip netns exec "$(host $node)" env GLOO_SOCKET_IFNAME=link0 INSTEP_HOST="node$node" \
    OMP_NUM_THREADS=1 torchrun --nnodes 2 --node-rank $node --nproc-per-node "$ranks_per_host" \
    --master-addr 10.77.0.1 "$@" &
  launchers+=($!)
done
for launcher in "${launchers[@]}"; do wait "$launcher"; done
