# Instruction following, from IFEval's, open-instruct's or Nemotron's rows: 1 if every constraint is met.
type: instructions
