"""What `feeder init` computes and writes.

`project` writes the files, with the config that `config_template` chooses. With `--segment`,
`segments` first cuts long recordings at the places that `silences` finds.
"""
