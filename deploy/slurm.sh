#!/usr/bin/env bash
# A trainer that publishes as "policy", and vLLM servers that follow it. The arguments go to torchrun:
#
#   MODEL=meta-llama/Llama-3.1-8B sbatch deploy/slurm.sh -m torchtitan.train --module recipes.torchtitan \
#     --config llama3_8b --override 'mx_plugins.torchtitan.publish={"model_name": "policy", "rollout_tp": 8}'
#
# Submit it from a folder that every node shares.
#SBATCH --nodes=4 --gpus-per-node=8 --exclusive
set -euo pipefail
: "${MODEL:?must name the model whose config and tokenizer vLLM takes}" "${VLLM_NODES:=2}" "${GPUS:=8}" "${NIC:=eth0}"
mapfile -t nodes < <(scontrol show hostnames)
head=${nodes[0]} trainers=$((${#nodes[@]} - VLLM_NODES))

MX_AUTH_TOKEN_PATH=$(mktemp "$PWD/.mx-token.XXXXXX")  # Only you can read it.
trap 'rm "$MX_AUTH_TOKEN_PATH"; kill $(jobs -p); wait' EXIT
head -c 32 /dev/urandom | base64 >"$MX_AUTH_TOKEN_PATH"
# Ranks listen on the interface that routes to this address, and on every RDMA port.
export MX_AUTH_TOKEN_PATH MX_SERVER_ADDRESS=$head:8001 GLOO_SOCKET_IFNAME=$NIC NCCL_SOCKET_IFNAME=$NIC
# To choose the ports yourself:  export UCX_NET_DEVICES=mlx5_0:1,mlx5_1:1,$NIC

mx-plugins serve --host 0.0.0.0 --port 8001 &
for node in "${nodes[@]:trainers}"; do
  srun --nodes=1 --ntasks=1 --nodelist="$node" vllm serve "$MODEL" --host "$node" --port 8000 \
    --tensor-parallel-size "$GPUS" --served-model-name policy --load-format mx_plugins &
done
for ((rank = 0; rank < trainers; rank++)); do
  srun --nodes=1 --ntasks=1 --nodelist="${nodes[rank]}" torchrun --nnodes="$trainers" --node-rank="$rank" \
    --nproc-per-node="$GPUS" --master-addr="$head" --master-port=29500 "$@" &
  training+=($!)
done
for process in "${training[@]}"; do wait "$process"; done
