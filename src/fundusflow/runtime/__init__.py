"""Running the workflow: environments, resources, the step launcher and Snakemake."""
