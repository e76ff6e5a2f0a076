# Sourced by the scripts in this folder.
#   MPIRUN    the launcher and its options (default: mpirun)
#   RESULTS   where the JSON files go (default: ./results)
#   MEMORY    the two ends' memory (default: D D)
set -euo pipefail
: "${MPIRUN:=mpirun}" "${RESULTS:=results}" "${MEMORY:=D D}"
mkdir -p "$RESULTS"

# bench NAME [SETTING=VALUE...] BENCHMARK [OPTION...] runs one validated benchmark into $RESULTS/NAME.json.
# The settings go through env because some launchers keep the environment from ranks on other nodes.
bench() {
    local name=$1 settings=()
    shift
    while [[ $1 == *=* ]]; do
        settings+=("$1")
        shift
    done
    echo "## $name"
    $MPIRUN -n "${RANKS:-2}" env "${settings[@]}" gpumpi-bench "$1" $MEMORY -c --json "$RESULTS/$name.json" "${@:2}"
}
