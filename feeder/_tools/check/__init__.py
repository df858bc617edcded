"""What `feeder check` computes.

`scan` finds which clips are served. With `--deep`, `deep` decodes those clips, `findings` flags the
suspect ones, and `exclude` can write their ids to a file. `report` summarises everything.
"""
