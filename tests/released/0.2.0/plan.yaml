clean_runs: 2
data: stored_recipe.loaders
faults:
  bits:
    sign: 1
    top_exponent: 4
  counts:
  - 1
  - 4
  phases:
  - 60
full_trials: 6
horizon: 10
model: stored_recipe.Module
paired: true
step_trials: 160
