#!/usr/bin/env bash
# The runs behind docs/results/index.md. Run it again to continue after an interruption.
# Usage: benchmarks/learning.sh RETINAMNIST_NPZ
set -euo pipefail
retina=$1

fit() {
  fl-lightning fit "${@:2}" --trainer.wandb.mode=disabled --trainer.run_dir="runs/learning/$1"
}

for seed in 0 1 2; do
  for head in Binomial CrossEntropy OrdinalEncoding; do
    choice=(--model.head="$head" --seed_everything="$seed")
    fit "retina-$head-$seed" --config data/retinamnist --data.source.path="$retina" "${choice[@]}"
  done
done
