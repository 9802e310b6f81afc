"""Statistical disclosure control, applied when a release is written.

Analyses produce exact tables and models, and never read `study.disclosure`. Each table's
`TableSchema` declares the counts that its values depend on (`suppression_rules`) and how its rows
are related (`structure`). This package only withholds values, rounds them or merges adjacent bins.

A count is *small* if it is under `disclosure.threshold`. *Primary suppression* withholds a small
count and the estimates that depend on it. *Secondary suppression* withholds further values from
which a small count could be derived, usually by subtraction (*differencing*).

`control.apply_disclosure_control` runs steps 1 to 5, and `report.release` runs step 6:

1. `model` removes the coefficients of sparse cells, and `baseline` coarsens the baseline hazard.
2. `level_counts` suppresses a level's size in every table that counts it. `sparse_cells` adds the
   levels that would reveal a withheld cell's events, and `nesting` finds equivalent levels.
3. `secondary` applies each table's `structure`, with `level_filters` for subpopulations.
4. `risk_cuts`, `horizons` and `small_models` protect the validation tables.
   `companions` extends steps 2 and 4 to subtraction from the main study's release.
5. `rare_levels` redacts the names of levels with few patients.
6. `primary` applies each table's `suppression_rules`, suppresses small counts and rounds the rest.

Steps 2 and 3 share the rule in `complementary` that chooses which further counts to suppress.
To protect a new table, declare its `suppression_rules` and `structure`. Add code here only for a
relation between tables. docs/reference/outputs.md lists the rules and their known limits.
"""
