"""The study workflow. `snakemake --list-target-rules` lists its targets."""


include: "workflow/rules/common.smk"
include: "workflow/rules/synthetic.smk"
include: "workflow/rules/extract.smk"
include: "workflow/rules/cohort.smk"
include: "workflow/rules/model.smk"
include: "workflow/rules/checks.smk"


for target in TARGETS:

    include: f"workflow/rules/{target}.smk"


include: "workflow/rules/release.smk"


rule all:
    """Run the main study, and write its release to results/release/."""
    default_target: True
    input:
        "results/release/report.html",
