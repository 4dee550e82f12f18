# Maths with thinking: the answer counts most, with a nudge for the tags and against running out of room.
type: sum
weights: {format: 0.1}
parts:
  correct: {type: verifier}
  format: {type: format}
  length: {type: length, max_tokens: "${MAX_TOKENS:-512}"}
