# Sourced by the openrlhf_*.sh recipes: start servers, wait for them, train, and clean up.
# docs/trainers/openrlhf.md lists the variables. It needs bash 4 and curl.
set -euo pipefail

CONFIGS=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/configs # in a clone
: "${PYTHON:=python}" "${MODEL:=Qwen/Qwen2.5-1.5B-Instruct}" "${GPUS:=8}" "${NODES:=1}" "${OUT:=runs/openrlhf}"
: "${DATA:=zhuzilin/dapo-math-17k}" "${INPUT_KEY:=prompt}" "${LABEL_KEY=label}"
: "${REWARD:=verifier}" "${REWARD_HOST:=127.0.0.1}" "${REWARD_PORT:=5000}" "${START_SECONDS:=1800}"

# OpenRLHF renamed its flags in 0.10.2.
declare -A OLD_FLAGS=(
    [--reward.remote_url]=--remote_rm_url
    [--actor.model_name_or_path]=--pretrain
    [--actor.gradient_checkpointing_enable]=--gradient_checkpointing
    [--actor.num_nodes]=--actor_num_nodes [--actor.num_gpus_per_node]=--actor_num_gpus_per_node
    [--ref.num_nodes]=--ref_num_nodes [--ref.num_gpus_per_node]=--ref_num_gpus_per_node
    [--critic.num_nodes]=--critic_num_nodes [--critic.num_gpus_per_node]=--critic_num_gpus_per_node
    [--algo.advantage.estimator]=--advantage_estimator
    [--algo.kl.init_coef]=--init_kl_coef [--algo.kl.use_loss]=--use_kl_loss [--algo.kl.estimator]=--kl_estimator
    [--ckpt.output_dir]=--save_path [--ckpt.path]=--ckpt_path
    [--data.prompt_dataset]=--prompt_data [--data.max_len]=--max_len
    [--data.input_key]=--input_key [--data.label_key]=--label_key
    [--data.apply_chat_template]=--apply_chat_template
    [--ds.zero_stage]=--zero_stage [--ds.enable_sleep]=--deepspeed_enable_sleep
    [--rollout.batch_size]=--rollout_batch_size [--rollout.micro_batch_size]=--micro_rollout_batch_size
    [--rollout.n_samples_per_prompt]=--n_samples_per_prompt
    [--train.batch_size]=--train_batch_size [--train.micro_batch_size]=--micro_train_batch_size
    [--train.colocate_all]=--colocate_all_models
    [--vllm.num_engines]=--vllm_num_engines [--vllm.tensor_parallel_size]=--vllm_tensor_parallel_size
    [--vllm.enable_sleep]=--vllm_enable_sleep [--vllm.gpu_memory_utilization]=--vllm_gpu_memory_utilization
)

fail() {
    echo "Error: $*" >&2
    exit 2
}

OPENRLHF_VERSION=$("$PYTHON" -c 'from importlib.metadata import version; print(version("openrlhf"))' 2>/dev/null) ||
    fail "OpenRLHF is not installed for $PYTHON. Install it with pip install 'openrlhf[vllm]', or set PYTHON."

openrlhf_is_before() {
    ! printf '%s\n' "$1" "$OPENRLHF_VERSION" | sort --version-sort --check=quiet
}

started=() # the latest first, which is the order to stop them in
stop_all() {
    for pid in "${started[@]}"; do
        kill "$pid" 2>/dev/null && wait "$pid" || true
    done
}
trap stop_all EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

answers() {
    curl --silent --fail --noproxy '*' --max-time 5 --output /dev/null "$1"
}

# start_and_wait HEALTH_URL COMMAND...
start_and_wait() {
    local url=$1 deadline=$((SECONDS + START_SECONDS))
    shift
    ! answers "$url" || fail "another server already answers at $url. Stop it, or choose another port."
    "$@" &
    started=("$!" "${started[@]}")
    until answers "$url"; do
        kill -0 "${started[0]}" 2>/dev/null || fail "the server for $url stopped; its message is above."
        ((SECONDS < deadline)) || fail "$url was not ready within START_SECONDS=$START_SECONDS."
        sleep 0.2
    done
}

# serve_reward [flags of rl-rewards serve]: serves $REWARD and sets REWARD_URL.
serve_reward() {
    if [[ $REWARD_HOST != 127.0.0.1 ]]; then
        export RL_REWARDS_TOKEN=${RL_REWARDS_TOKEN:-$("$PYTHON" -c 'import secrets; print(secrets.token_hex(16))')}
    elif ((NODES > 1)); then
        fail "with NODES=$NODES, set REWARD_HOST to this node's address, so that the others can reach it."
    fi
    local address=http://$REWARD_HOST:$REWARD_PORT flags
    read -ra flags <<<"${SERVE_FLAGS:-}"
    start_and_wait "$address/health" \
        "$PYTHON" -m rl_rewards serve "$REWARD" --host "$REWARD_HOST" --port "$REWARD_PORT" "$@" "${flags[@]}"
    REWARD_URL=$address/get_reward${RL_REWARDS_TOKEN:+?token=$RL_REWARDS_TOKEN}
}

# train [flags of OpenRLHF]: a later flag overrides an earlier one.
train() {
    local flags=(
        --reward.remote_url "$REWARD_URL"
        --actor.model_name_or_path "$MODEL" --actor.gradient_checkpointing_enable
        --data.prompt_dataset "$DATA" --data.input_key "$INPUT_KEY" ${LABEL_KEY:+--data.label_key "$LABEL_KEY"}
        --data.apply_chat_template --data.max_len 4096
        --actor.num_nodes "$NODES" --actor.num_gpus_per_node "$GPUS"
        --ref.num_nodes "$NODES" --ref.num_gpus_per_node "$GPUS"
        --vllm.num_engines $((NODES * GPUS)) --vllm.tensor_parallel_size 1 --vllm.gpu_memory_utilization 0.6
        --train.colocate_all --vllm.enable_sleep --ds.enable_sleep --ds.zero_stage 3
        --rollout.batch_size 128 --rollout.micro_batch_size 8 --train.batch_size 128 --train.micro_batch_size 2
        --ckpt.output_dir "$OUT/model" --ckpt.path "$OUT/checkpoints"
        "$@"
    )
    if openrlhf_is_before 0.10.2; then
        for i in "${!flags[@]}"; do
            [[ ${flags[i]} != --* ]] || flags[i]=${OLD_FLAGS[${flags[i]}]:-${flags[i]}}
        done
    fi
    if openrlhf_is_before 0.9.2; then flags+=(--bf16); fi # the default since then
    # In the background, so that a signal to this script is acted on at once.
    "$PYTHON" -m openrlhf.cli.train_ppo_ray "${flags[@]}" &
    started=("$!" "${started[@]}")
    wait "$!"
}
