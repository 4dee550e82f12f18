# Also Athene-RM-70B.
type: model
model: Nexusflow/Athene-RM-8B
