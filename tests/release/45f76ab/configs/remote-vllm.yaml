# A reward model behind vLLM. REWARD_URL may list replicas, joined by commas.
#   vllm serve Skywork/Skywork-Reward-V2-Qwen3-8B --runner pooling --host 127.0.0.1
type: remote
protocol: vllm
url: ${REWARD_URL:-http://127.0.0.1:8000}
model: ${REWARD_MODEL:-Skywork/Skywork-Reward-V2-Qwen3-8B}
