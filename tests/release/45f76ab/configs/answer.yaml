# The right answer, with a nudge for thinking in tags. It works in a trainer, in a server and on files.
type: sum
weights: {format: 0.1}
parts:
  correct: {type: verifier}
  format: {type: format}
