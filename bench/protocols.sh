#!/usr/bin/env bash
# Latency and bandwidth of each protocol, above the size up to which every message is eager.
# The last line of each table says whether the protocol was usable; PROTOCOLS=aware needs a CUDA-aware library.
# Arguments go to each benchmark.
. "$(dirname "$0")/common.sh"

for protocol in ${PROTOCOLS:-eager staged shared p2p}; do
    bench "latency-$protocol" latency --protocol "$protocol" -m 8K:16M "$@"
    bench "bw-$protocol" bw --protocol "$protocol" -m 8K:1M "$@"
done
