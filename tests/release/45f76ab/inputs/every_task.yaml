# With every.yaml and every.json, this uses every type and every key. It is loaded, never started.
type: log
path: runs/rewards.jsonl
completion_ids: false
prefill: &prefill <think>
reward:
  type: sum
  prefill: *prefill
  parts:
    answer:
      type: normalize
      prefill: *prefill
      reward:
        type: gate
        prefill: *prefill
        condition: {type: format, prefill: *prefill}
        otherwise: 0
        reward:
          type: cascade
          prefill: *prefill
          stages:
            - {type: verifier, prefill: *prefill, rounded_references: true, extract: "own.py:after_arrow"}
            - {type: judge, prefill: *prefill, model: org/judge, url: "http://127.0.0.1:8000/v1", verdict: text, images: false}
    long: {type: length, prefill: *prefill, max_tokens: 512}
    pool: {type: ray_pool, prefill: *prefill, replicas: 2, reward: {type: model, prefill: *prefill, model: org/rm}}
    served: {type: tolerate, prefill: *prefill, reward: {type: remote, prefill: *prefill, url: "http://127.0.0.1:8000"}}
    own: {type: python, path: "own.py:exact", style: trl, shape: text, batch: group, processes: 2, timeout: 5, on_timeout: 0, needs_reference: true, parts: [case]}
    threaded: {type: python, path: "own.py:brief", concurrency: 4}
    paired:
      type: pairwise
      name: paired
      reference_column: gold
      prefill: *prefill
      judge: &judge {type: judge, model: org/judge, url: "http://127.0.0.1:8000/v1"}
      against: group
      template: "{question} Is A or B better? A: {response_a} B: {response_b}"
      group_size: 4
      max_calls: 8
    paired_from_file: {type: pairwise, judge: *judge, against: reference, template_file: pair.txt}
    routed:
      type: route
      prefill: *prefill
      column: task
      default: format
      routes:
        code:
          type: code
          name: tests
          reference_column: gold
          prefill: *prefill
          partial: true
          timeout: 2
          memory: 1GiB
          sandbox: bubblewrap
          tolerance: 1e-4
          workers: 2
        checked: {type: code, checker: "own.py:adds_up"}
        fusion: {type: code, url: "http://127.0.0.1:8080", retry_seconds: 30}
        instructions:
          type: instructions
          name: constraints
          reference_column: gold
          prefill: *prefill
          partial: true
          loose: true
          constraints: {}
        tools: {type: tool_calls, name: calls, reference_column: gold, prefill: *prefill, partial: true, ordered: true, match: bfcl}
        chat:
          type: rubric
          name: criteria
          reference_column: gold
          prefill: *prefill
          judge: *judge
          column: points
          negative: avoided
          template: "{question} {response} Does it meet this? {criterion}"
        chat_from_file: {type: rubric, judge: *judge, template_file: criterion.txt}
