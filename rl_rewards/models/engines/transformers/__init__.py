"""The engine that runs a model in this process, with transformers.

`engine` cuts a call into batches, and `runners` runs each batch. For a supported decoder, a batch is a
`pack`, in which shared prefixes appear once. `forward_pass` then connects the model's layers to the kernels
in `attention`.
"""
