# An encoder of the classifier family. It reads the prompt and the completion as a pair of texts.
type: model
model: OpenAssistant/reward-model-deberta-v3-large-v2
