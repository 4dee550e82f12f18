#!/usr/bin/env bash
# The set-up of arXiv 2503.23829: a vLLM judge compares a response's last line with a reference from DATA,
# a JSON list of {"query": [system message, user message], "label": reference}.
#   DATA=train.json MODE=soft NORMALIZE=group recipes/openrlhf_rlvr.sh
#
# The arguments go to OpenRLHF, and every score is logged to $OUT/rewards.jsonl. Beside the variables
# that docs/trainers/openrlhf.md lists, there are these:
#   MODE                     soft is yes / (yes + no). hard is 1 if yes > no. An empty response gets 0.
#   NORMALIZE                Take z-scores over the batch, or over each group of 4.
#   JUDGE_MODEL              The judge, which the recipe starts on vLLM.
#   JUDGE_GPU                The judge's GPU. By default it is the one after those that train.
#   JUDGE_PORT, JUDGE_FLAGS  The port and further flags for vLLM.
#   JUDGE_URL                A judge that is already running.
#
# The formulas are those of the authors' released server, with these differences:
# - An outage, or a verdict with neither label, is a failure here and 0 there.
# - Thinking is removed first, and a response whose thinking never closes gets 0.
# - The last line loses its indentation.
# - An empty label is an error, and so is normalising over a request of one sample.
# - The judge gets our prompt. To use the one that it was tuned on, change configs/rlvr*.yaml.
# - The paper's equation 4, P(yes) for a yes and 1 - P(no) for a no, is not offered. It equals soft when
#   yes and no hold all the probability.
: "${DATA:?Set DATA to the JSON file of questions and references}" "${INPUT_KEY:=query}" "${LABEL_KEY=}"
: "${MODEL:=Qwen/Qwen2.5-7B}" "${GPUS:=4}" "${OUT:=runs/rlvr}" "${JUDGE_GPU:=$GPUS}" "${JUDGE_PORT:=8000}"
source "$(dirname "$0")/openrlhf_common.sh"
export OUT MODE=${MODE:-soft} NORMALIZE=${NORMALIZE:-batch}
export JUDGE_MODEL=${JUDGE_MODEL:-virtuoussy/Qwen2.5-7B-Instruct-RLVR}

[[ $MODE =~ ^(soft|hard)$ ]] || fail "MODE is soft or hard, not $MODE."
[[ $NORMALIZE =~ ^(batch|group)$ ]] || fail "NORMALIZE is batch or group, not $NORMALIZE."

# From 0.9.1 OpenRLHF sends one sample a request. The server can gather a group of them, but not a batch:
# that is left to the estimator, which standardises the batch's advantages over tokens, so that long
# responses weigh more.
REWARD=$CONFIGS/rlvr-normalized.yaml gathering=()
if ! openrlhf_is_before 0.9.1; then
    if [[ $NORMALIZE == group ]]; then gathering=(--group-size 4); else REWARD=$CONFIGS/rlvr.yaml; fi
fi

if [[ -z ${JUDGE_URL:-} ]]; then
    export JUDGE_URL=http://127.0.0.1:$JUDGE_PORT/v1
    read -ra judge_flags <<<"${JUDGE_FLAGS:-}"
    start_and_wait "${JUDGE_URL%/v1}/health" env CUDA_VISIBLE_DEVICES="$JUDGE_GPU" \
        "$PYTHON" -m vllm.entrypoints.cli.main serve "$JUDGE_MODEL" \
        --host 127.0.0.1 --port "$JUDGE_PORT" "${judge_flags[@]}"
    export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 $((GPUS - 1)))} # keep Ray off the judge's
fi
serve_reward --references "$DATA" ${gathering[@]+"${gathering[@]}"}
train --algo.advantage.estimator reinforce --rollout.n_samples_per_prompt 4 --algo.kl.init_coef 0.01 "$@"
