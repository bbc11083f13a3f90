#!/bin/sh
# From a profile to a checkpoint in Megatron's layout and back, with two CPU processes for a cluster.
#   examples/cluster.sh FOLDER
set -eu
examples=$(dirname "$(realpath "$0")") model=HuggingFaceTB/SmolLM2-135M
mkdir -p "${1:?a folder to work in}" && cd "$1"
export OMP_NUM_THREADS=1
PS4='
$ '
set -x

torchrun --nproc-per-node 2 -m snugfit profile $model -o profile.json --method full --max-length 256
snugfit plan $model --profile profile.json --batch-size 8 --max-length 256 --pp 2 --vpp 1 --top 2 -o plan.json
snugfit convert $model -o checkpoint --to megatron --plan plan.json --names local --json >convert.json
python "$examples/load_in_megatron.py" $model convert.json megatron
snugfit convert megatron/torch_dist -o back --to hf --hf-config $model
snugfit diff $model back
