# A checkpoint from OpenRLHF's train_rm.
type: model
model: OpenRLHF/Llama-3-8b-rm-700k
normalize: false  # true subtracts the mean in its config and divides by the std
