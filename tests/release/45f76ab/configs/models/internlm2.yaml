# Also internlm2-1_8b-reward and internlm2-20b-reward. Their remote code is not run.
type: model
model: internlm/internlm2-7b-reward
