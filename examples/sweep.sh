#!/bin/bash
# Trains each method with each seed, and compares the methods on the val split. Run it again to resume.
# In a SLURM job array, it trains only the run whose index is the task's id.
set -euo pipefail
trap 'exit 143' TERM # With a trap, bash waits until `itm` has saved its checkpoint.

# Each line is a method's name, followed by its flags for `itm train`. The first method is the baseline.
methods=(
    "saf      --model saf --recipe tuned"
    "saf-lr   --model saf --recipe tuned --set learning_rate=1e-3"
)
seeds=(0 1 2)

if (($# < 2)); then
    echo "Usage: $0 STORE OUTPUT_DIRECTORY [flags for every itm train]" >&2
    exit 2
fi
store=$1 output_directory=$2
shift 2

run_index=0 named_runs=()
for method in "${methods[@]}"; do
    read -ra words <<<"$method"
    for seed in "${seeds[@]}"; do
        run=$output_directory/${words[0]}/seed-$seed
        if ((run_index == ${SLURM_ARRAY_TASK_ID:-run_index})); then
            itm train "$store" --out "$run" --seed "$seed" "${words[@]:1}" "$@" >&2
        fi
        named_runs+=("${words[0]}=$run")
        run_index=$((run_index + 1))
    done
done

if [[ -z ${SLURM_ARRAY_TASK_ID:-} ]]; then
    itm evaluate --each --split val --table markdown "${named_runs[@]}" | tee "$output_directory/val.md"
fi
