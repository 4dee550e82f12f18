# `make docs` copies the pages, and the files that they link to, into build/pages in the repository's layout.
# So the same links work here and on GitHub.
site_name: rl-rewards
docs_dir: build/pages
site_dir: build/site
strict: true
validation:
  links: {anchors: warn, unrecognized_links: warn}
  nav: {omitted_files: warn}
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, search.highlight]
extra_css: [docs/site.css]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]

nav:
  - Home: README.md
  - docs/tutorial.md
  - docs/concepts.md
  - Guides:
      - docs/guides/agent.md
      - docs/guides/use-a-judge.md
      - docs/guides/use-a-reward-model.md
      - docs/guides/write-a-reward.md
      - docs/guides/moving.md
      - docs/guides/shaping.md
      - docs/guides/test-a-reward.md
      - docs/guides/flat-reward.md
      - docs/guides/catch-a-hack.md
  - Trainers:
      - docs/trainers/trl.md
      - docs/trainers/ppo.md
      - docs/trainers/deepspeed.md
      - docs/trainers/openrlhf.md
      - docs/trainers/verl.md
      - docs/trainers/swift.md
      - docs/trainers/slime.md
      - docs/trainers/verifiers.md
      - docs/trainers/nemo-gym.md
      - docs/trainers/others.md
  - Rewards:
      - docs/reference/rewards.md
      - docs/reference/verifier.md
      - docs/reference/short-answer.md
      - docs/reference/code.md
      - docs/reference/sql.md
      - docs/reference/json.md
      - docs/reference/instructions.md
      - docs/reference/tool-calls.md
      - docs/reference/reasoning-gym.md
      - docs/reference/grounding.md
      - docs/reference/shape.md
      - docs/reference/repetition.md
      - docs/reference/brevity.md
      - docs/reference/models.md
      - docs/reference/judge.md
      - docs/reference/rubrics.md
      - docs/reference/remote.md
      - docs/reference/watch.md
      - docs/reference/log.md
  - Commands:
      - docs/reference/init.md
      - docs/reference/check.md
      - docs/reference/audit.md
      - docs/reference/score.md
      - docs/reference/compare.md
      - docs/reference/report.md
      - docs/reference/server.md
  - More reference:
      - docs/reference/configs.md
      - docs/reference/custom.md
      - docs/reference/failures.md
      - docs/reference/rollouts.md
      - docs/reference/files.md
      - docs/reference/vllm.md
      - docs/reference/colocation.md
      - docs/reference/ray.md
  - docs/status.md
  - docs/benchmarks.md
  - CHANGELOG.md
  - Contributing:
      - CONTRIBUTING.md
      - docs/internals/architecture.md
