# The objectives are in `parts`. Its remote code is not run.
type: model
model: RLHFlow/ArmoRM-Llama3-8B-v0.1
