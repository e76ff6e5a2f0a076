#!/usr/bin/env bash
# What registering the bounce buffers with CUDA is worth, on the protocols that use them.
# Arguments go to each benchmark.
. "$(dirname "$0")/common.sh"

for protocol in ${PROTOCOLS:-eager staged}; do
    for register in on off; do
        bench "register-$register-$protocol" GPUMPI_REGISTER=$register \
            latency --protocol "$protocol" --sizes 8,16K,256K,4M,16M "$@"
    done
done
