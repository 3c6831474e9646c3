# Builds one of the rules' environments and writes its prefix, for `runtime/environments.py`.


rule locate_environment:
    output:
        "prefix.txt",
    conda:
        f"../envs/{config['name']}.yaml"
    shell:
        'printf %s "$CONDA_PREFIX" > {output}'
