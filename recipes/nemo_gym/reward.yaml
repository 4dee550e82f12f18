# NeMo Gym's rows of mathematics keep the answer in this column.
type: verifier
reference_column: expected_answer
