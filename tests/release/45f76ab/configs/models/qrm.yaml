# The objectives, each the mean of its quantiles, are in `parts`. Its remote code is not run.
type: model
model: nicolinho/QRM-Llama3.1-8B
