format: jb-book
root: book/index
parts:
  - caption: From the score to PPO
    numbered: 1
    chapters:
      - file: book/foundations/policy_gradient
      - file: book/algorithms/reinforce
      - file: book/foundations/baselines
      - file: book/foundations/trust_regions
      - file: book/foundations/gae
      - file: book/algorithms/ppo
      - file: book/foundations/chain
  - caption: Language models
    numbered: 1
    chapters:
      - file: book/foundations/tokens
      - file: book/foundations/kl
      - file: book/foundations/aggregation
      - file: book/algorithms/rloo
      - file: book/algorithms/reinforce_pp
      - file: book/algorithms/grpo
      - file: book/algorithms/dr_grpo
      - file: book/algorithms/dapo
      - file: book/algorithms/gspo
      - file: book/algorithms/cispo
      - file: book/algorithms/sapo
      - file: book/algorithms/gmpo
      - file: book/algorithms/grpo_tis
      - file: book/algorithms/quatro
      - file: book/algorithms/atlas
  - caption: Diagnostics
    numbered: 1
    chapters:
      - file: book/diagnostics/ess
      - file: book/diagnostics/mismatch
      - file: book/diagnostics/clipping
      - file: book/diagnostics/entropy
      - file: book/diagnostics/length_bias
      - file: book/diagnostics/case_study
  - caption: In practice
    numbered: 1
    chapters:
      - file: book/foundations/rewards
      - file: book/practice/train
      - file: book/practice/trainers
      - file: book/practice/identify
      - file: book/practice/frameworks
      - file: book/practice/design_your_own
      - file: book/practice/questions
  - caption: Reference
    chapters:
      - file: book/reference/summary
      - file: book/reference/notation
      - file: book/reference/checks
      - file: book/reference/glossary
      - file: book/reference/api
      - file: book/reference/performance
      - file: book/reference/contributing
      - file: book/reference/bibliography
