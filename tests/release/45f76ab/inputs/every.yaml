# With every.json, this uses every type and every key. It is loaded, never started.
type: log
name: logged
reference_column: gold
path: ${OUT:-runs}/rewards.jsonl
reward:
  type: normalize
  name: normalized
  reference_column: gold
  by: batch
  scale: no
  group_size: 8
  reward:
    Type: SUM
    name: total
    reference_column: gold
    weights: {shape: 1e-1, long: 0.5}
    parts:
      shape: {type: format, name: shape, reference_column: gold, pattern: '^A: $${X}', think: on, answer: true}
      long: {type: length, name: long, reference_column: gold, max_tokens: "${MAX_TOKENS:-512}", buffer: 64, tokenizer: org/policy}
      gated:
        type: gate
        name: gated
        reference_column: gold
        condition: format
        otherwise: -2
        threshold: 0.25
        reward:
          type: cascade
          name: correct
          reference_column: gold
          threshold: 0.75
          stages:
            - {type: verifier, name: rule, reference_column: gold, strict: true, tolerance: 1e-3}
            - type: judge
              name: remote_judge
              reference_column: gold
              model: org/judge
              url: [http://127.0.0.1:8000/v1, http://127.0.0.1:8001/v1]
              template_file: template.txt
              labels: {yes: 1, no: 0}
              mode: hard
              retry_seconds: 30
              system: Be strict.
              response: last_line
              max_response_chars: 2_000
              reasoning_tokens: 128
              calibration: {scale: 2, bias: -0.5}
              min_label_probability: 0.1
              extra_body: {top_logprobs: 5, max_tokens: null}
              timeout: 20
              max_in_flight: 8
              requests_per_second: 4
              api_key_env: JUDGE_KEY
      routed:
        type: route
        name: routed
        reference_column: gold
        column: task
        routes:
          1: {type: python, name: own, reference_column: gold, path: "own.py:Contains", args: {odds: 3}, folder: .}
          chat:
            type: tolerate
            name: tolerant
            reference_column: gold
            fallback: -1
            max_rate: 0.2
            reward: {type: python, path: "own.py:sandbox"}
