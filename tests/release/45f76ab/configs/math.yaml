# Maths with thinking: the answer counts most, with a nudge for the tags and against running out of room.
# Length counts the ids that TRL passes. To serve this or score a file, give it a tokenizer.
type: sum
weights: {format: 0.1}
parts:
  correct: {type: verifier}
  format: {type: format}
  length: {type: length, max_tokens: "${MAX_TOKENS:-512}"}
