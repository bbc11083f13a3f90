#!/bin/sh
# From a table of prompts and answers to a 4-bit model that answers in llama.cpp.
#   examples/laptop.sh TRAIN TEST PROMPT FOLDER
set -eu
train=$(realpath "${1:?a file to train on}") test=$(realpath "${2:?a file to test on}")
prompt=${3:?a prompt to answer} model=HuggingFaceTB/SmolLM2-135M-Instruct
mkdir -p "${4:?a folder to work in}" && cd "$4"
PS4='
$ '
set -x

snugfit plan $model --batch-size 16 --max-length 64 --top 1
snugfit finetune $model "$train" -o run --batch-size 16 --lr 1e-3 --steps 100 --samples 0
snugfit eval run --data "$test" --generate
snugfit quantize run -o small --calibration-tokens 8192 --for-export gguf
snugfit eval run small --data "$test" --generate
snugfit export small -o small.gguf
snugfit generate small "$prompt"
llama-completion -m small.gguf --jinja --single-turn --temp 0 --no-display-prompt --simple-io \
  --prompt "$prompt" 2>llama.log
