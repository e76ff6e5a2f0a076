#!/usr/bin/env bash
# Latency of large messages by chunk size, on the protocols that go through the host.
# Arguments go to each benchmark.
. "$(dirname "$0")/common.sh"

for protocol in ${PROTOCOLS:-staged shared}; do
    for chunk in ${CHUNKS:-64K 256K 1M 4M}; do
        bench "chunk-$chunk-$protocol" GPUMPI_CHUNK_SIZE="$chunk" \
            latency --protocol "$protocol" --sizes 1M,4M,64M -i 20 "$@"
    done
done
