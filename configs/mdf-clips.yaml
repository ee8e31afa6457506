# MDF on its paper's split: 30% of the clips are tested, drawn without regard to their source. Near-duplicates inflate the score.
# The paper trains on the other 70%. Here data.holdout takes a tenth of those, which leaves 63%.
base: mdf
data:
  partition: clips
