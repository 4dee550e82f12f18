# Tool calls against the expected ones, from BFCL's, xLAM's, ToolRL's or OpenAI's rows.
type: tool_calls
partial: true  # the share of the expected calls; a surplus or malformed one costs
