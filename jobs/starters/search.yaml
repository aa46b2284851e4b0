# SAT's interval against the worse of two attackers, in the campaign that `quintain init` writes.
name: sat-interval
campaign: campaign.yaml
space:
  defenses.sat.low: {uniform: [0, 1]}
  defenses.sat.high: {loguniform: [0.5, 8]}
objective: {metric: success_rate, mode: min, where: {defense: sat}}
trials: 8
