# Pays only for a marked answer, and allows decimals to be off by 0.1%.
type: verifier
strict: true
tolerance: 0.001
